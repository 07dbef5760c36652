"""The values of *what is learned* keys that a file leaves out: today's, or those that a stored run began with."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from raytrain.config.problems import ExperimentError, Problem
from raytrain.config.schema.base import Section
from raytrain.config.schema.experiment import LEARNING_KEYS, Experiment
from raytrain.config.schema.learning import DEFAULT_RATES, Descent, Sgd
from raytrain.config.tree import KeyPath, dotted, undotted

S = TypeVar("S", bound=Section)
Defaults = Mapping[str, Any]
"""By dotted key. `data[chat].seq_len` holds only where that section has that type."""

FORMER_DEFAULTS: Defaults = {
    "optimizer.lr": 1e-3,
    "data.val_tolerance": 4.0,
    "data[chat].seq_len": 1024,
    "model.lora.experts": False,
    "train.exact_dropout": False,
    "train.batch_statistics": "microbatch",
}
"""What a key that was left out stood for in runs that have no `defaults` in their run.json.

A changed default needs a line here, and so does a new key whose default is not how those runs behaved.
"""

RATE = "optimizer.lr"
RATE_FOLLOWS = ("model.lora", "model.pretrained", "model.type", "optimizer.type", "loss.type", "start_from")


def default_keys(experiment: Experiment) -> dict[str, Any]:
    """The keys that were left out, with the values that they have."""
    return {dotted(path): value for path, value in _left_out(experiment, (), LEARNING_KEYS)}


def as_written(experiment: Experiment) -> dict[str, Any]:
    """`Experiment.spelled` without those keys, so that whoever reads it again can still tell them."""
    settings = experiment.spelled()
    for *parents, name in map(undotted, default_keys(experiment)):
        section: Any = settings
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.pop(name, None)
    return settings


def default_in(defaults: Defaults, key: str, experiment: Experiment, otherwise: Any) -> Any:
    section, _, rest = key.partition(".")
    kind = getattr(getattr(experiment, section, None), "type", None)
    return defaults.get(f"{section}[{kind}].{rest}", defaults.get(key, otherwise))


def with_stored_defaults(experiment: Experiment, stored: Defaults) -> Experiment:
    """The experiment with a stored run's values for the keys that it leaves out. A sweep hands them to its trials."""
    for key, value in default_keys(experiment).items():
        if (found := default_in(stored, key, experiment, value)) != value:
            experiment = _with_default(experiment, undotted(key), found)
    experiment = experiment.model_copy()
    experiment._source = replace(experiment.source, stored_defaults=stored)
    return experiment


def with_default_rate(experiment: Experiment, rate: float | None = None) -> Experiment:
    """If its learning rate is still open, the experiment with this one, or else with that for its kind of run."""
    if not has_open_rate(experiment):
        return experiment
    # SGD's steps scale with the gradient, and at a fine-tune's rate would hardly move the weights.
    kind = "training from scratch" if isinstance(experiment.optimizer, Sgd) else kind_of_run(experiment)
    usual = experiment.loss.default_rates.get(kind, DEFAULT_RATES[kind])
    return _with_default(experiment, undotted(RATE), usual if rate is None else rate)


def has_default_rate(experiment: Experiment) -> bool:
    return isinstance(experiment.optimizer, Descent) and "lr" not in experiment.optimizer.model_fields_set


def has_open_rate(experiment: Experiment) -> bool:
    """Whether neither the file nor a stored run gives the learning rate."""
    return has_default_rate(experiment) and RATE not in experiment.source.stored_defaults


def kind_of_run(experiment: Experiment) -> str:
    if experiment.model.lora:
        return "LoRA"
    is_trained = getattr(experiment.model, "pretrained", None) or experiment.start_from
    return "a full fine-tune" if is_trained else "training from scratch"


def check_default_rate(experiment: Experiment) -> None:
    """Refuse a schedule that was written for a higher rate than the default."""
    if not isinstance(experiment.optimizer, Descent) or not has_open_rate(experiment):
        return
    for name in ("min_lr", "start_lr"):
        if (getattr(experiment.lr_scheduler, name, None) or 0) > (peak := experiment.optimizer.lr):
            message = f"is above this run's default learning rate ({peak:g}). Lower it, or set optimizer.lr."
            node = experiment.source.tree and experiment.source.tree.closest(("lr_scheduler", name))
            raise ExperimentError([Problem(node.origin if node else None, f"lr_scheduler.{name}", message)])


def _left_out(section: Section, path: KeyPath, names: Iterable[str]) -> Iterator[tuple[KeyPath, Any]]:
    for name in names:
        if isinstance(value := getattr(section, name), Section):
            yield from _left_out(value, (*path, name), type(value).model_fields)
        elif name != "type" and name not in section.model_fields_set:
            yield (*path, name), value


def _with_default(section: S, path: KeyPath, value: Any) -> S:
    """Unlike after `model_copy`, the key still counts as left out."""
    name = str(path[0])
    new = _with_default(getattr(section, name), path[1:], value) if path[1:] else value
    changed = section.model_copy(update={name: new})
    changed.model_fields_set.intersection_update(section.model_fields_set)
    return changed
