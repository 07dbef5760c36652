"""Loading an `Experiment` from YAML files and overrides."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raytrain.config import yaml12
from raytrain.config.axolotl import is_axolotl
from raytrain.config.interpolation import Interpolator
from raytrain.config.layers import Layers, expand_home, is_file, merge
from raytrain.config.paths import anchor_paths
from raytrain.config.phases import phase_after
from raytrain.config.problems import ExperimentError, Problem
from raytrain.config.resolving import locate, resolve
from raytrain.config.rules import Conflict, conflicts
from raytrain.config.schema.evaluation import Eval
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.running import Tracking
from raytrain.config.sweep.reading import read_sweep
from raytrain.config.tree import Node, YamlOrigin, dotted, leaves
from raytrain.config.validation import validate_section
from raytrain.core.errors import InputError
from raytrain.core.usercode import reference_to
from raytrain.storage.files import has_match

_MOST_PHASES_CHECKED = 50
"""Any others are when their turn comes."""
_MOST_MISSING = 10
"""A pattern may take a walk through many folders."""


def load(path: str | os.PathLike[str], *overrides: str | os.PathLike[str] | Mapping[str, Any]) -> Experiment:
    """Read an experiment file. Further arguments are more files, merged left to right, and `key=value` overrides.

    A mapping holds overrides by their dotted keys. In it, a `type` may be a class or a function.
    Raises `ExperimentError` with everything that is wrong.
    """
    arguments = [word for argument in (path, *overrides) for word in _as_words(argument)]
    files = [expand_home(argument) for argument in arguments if not _is_override(argument)]
    if not files:
        raise InputError("Name an experiment file before the overrides. `raytrain init` writes one.")

    problems: list[Problem] = []
    tree = Layers(problems).combine(files, [argument for argument in arguments if _is_override(argument)])
    if is_axolotl(values := tree.plain()) and {"datasets", "pretraining_dataset"} & values.keys():
        command = shlex.join(["raytrain", "init", "--from", str(files[0])])
        raise ExperimentError([Problem(tree.origin, "", f"this is an Axolotl file. Convert it with: {command}")])
    origin = replace(tree.origin, file=str(files[0]), folder=files[0].absolute().parent)
    defaults = {"name": Node(files[0].stem.lstrip(".")[:100], origin), "working_dir": Node(".", origin)}
    written = Node(defaults | tree.value, origin)
    is_sweep = (sweep := written.find(("sweep",))) and sweep.value is not None
    experiment = (
        read_sweep(_ranked_by_monitor(written), problems) if is_sweep else resolve(written).valid_experiment(problems)
    )
    experiment._source = replace(experiment.source, arguments=tuple(arguments))
    for index, phase in enumerate(experiment.train.phases[:_MOST_PHASES_CHECKED] if not is_sweep else ()):
        try:
            phase_after(experiment, phase.after)
        except ExperimentError as error:
            faults = (Conflict((f"train.phases.{index}.set",), f"{one.key}: {one.message}") for one in error.problems)
            raise refusal(experiment, *faults) from None
    return experiment


def load_tracking(text: str, file: str, overrides: Sequence[str]) -> Tracking:
    """The `tracking` section of a stored experiment, whose other keys may need files or variables that are gone."""
    problems: list[Problem] = []
    stored = yaml12.parse(text, YamlOrigin(file, 1, Path.cwd()), problems).closest(("tracking",))
    changes = Layers(problems).overrides(overrides)
    if others := [key for key in changes.children() if key != "tracking"]:
        raise InputError(f"`{others[0]}` cannot be changed here. Give overrides such as tracking.tensorboard=true.")
    interpolator = Interpolator(merge(Node({"tracking": stored}, stored.origin), changes), problems)
    tracking, faults = validate_section("tracking", anchor_paths(interpolator.resolve()), interpolator.failed)
    if problems + faults:
        raise ExperimentError(problems + faults)
    return tracking


def load_stored(text: str, file: str, sections: Sequence[str], overrides: Sequence[str]) -> Experiment:
    """Some sections of a stored experiment, with stand-ins for the rest."""
    problems: list[Problem] = []
    stored = yaml12.parse(text, YamlOrigin(file, 1, Path.cwd()), problems)
    stand_ins = yaml12.parse("{data: {type: synthetic}, train: {}}", stored.origin, problems)
    kept = stored.with_children(
        stand_ins.children() | {key: node for key, node in stored.children().items() if key in sections}
    )
    resolution = resolve(merge(kept, Layers(problems).overrides(overrides)))
    about_the_data = [conflict for conflict in resolution.conflicts if conflict.keys[0].startswith("data.")]
    return replace(resolution, conflicts=about_the_data).valid_experiment(problems)


def check(experiment: Experiment, **changed: Any) -> None:
    """Raise if the experiment's values cannot work together, once the `changed` sections are put in."""
    if found := list(conflicts(dict(experiment) | changed)):
        raise refusal(experiment, *found)


def missing_data(experiment: Experiment) -> list[Problem]:
    """The first data that this machine lacks. That is no error in the file, which may be meant for another."""
    found = (
        Conflict((dotted(("data", *key)),), f"no file matches {path} on this machine.")
        for key, path in leaves(experiment.data.model_dump() if experiment.data.parts else {})
        if {"path", "val_path"} & set(key) and path and "://" not in path and not has_match(path)
    )
    return locate(islice(found, _MOST_MISSING), experiment.source.tree)


def refusal(experiment: Experiment, *found: Conflict) -> ExperimentError:
    """An error that points to where the conflicting keys were written."""
    return ExperimentError(locate(found, experiment.source.tree))


@contextmanager
def blaming(experiment: Experiment, key: str) -> Iterator[None]:
    """Give bad input found within the block the file and line of the key that it comes from."""
    try:
        yield
    except ExperimentError:
        raise
    except InputError as error:
        raise refusal(experiment, Conflict((key,), str(error))) from None


def _as_words(argument: str | os.PathLike[str] | Mapping[str, Any]) -> list[str]:
    def plain(value: Any) -> str:
        return reference_to(value) if callable(value) else os.fspath(value)

    if not isinstance(argument, Mapping):
        return [os.fspath(argument)]
    return [f"{key}={json.dumps(value, default=plain, ensure_ascii=False)}" for key, value in argument.items()]


def _is_override(argument: str) -> bool:
    return re.match(r"[^=/]*=", argument) is not None and not is_file(Path(argument))


def _ranked_by_monitor(written: Node) -> Node:
    """A sweep that names no metric takes `eval.monitor`, and with it which way that is better."""
    values, sweep = written.plain(), written.closest(("sweep",))
    with suppress(ValidationError, AttributeError):  # the file's own errors follow
        monitor = Eval.model_validate(values.get("eval", {})).monitor_under(values.get("loss", {}).get("type"))
        if isinstance(sweep.value, dict) and monitor.metric != "val/loss":
            is_the_same = values["sweep"].get("metric", monitor.metric) == monitor.metric
            defaults = {"metric": monitor.metric, "mode": monitor.mode or "auto"} if is_the_same else {}
            given = {key: Node(value, sweep.origin) for key, value in defaults.items()}
            return written.with_children(written.children() | {"sweep": sweep.with_children(given | sweep.children())})
    return written
