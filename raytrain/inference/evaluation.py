"""A trained model's validation metrics."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import DataOrigin
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.running import Precision
from raytrain.core.errors import InputError, RaytrainError, user_traceback
from raytrain.core.usercode import working_in
from raytrain.data.batches import Batches
from raytrain.data.prepare import prepare_validation
from raytrain.data.samples import SampleSource
from raytrain.data.tokenizing import Means
from raytrain.engine.callbacks.evaluation import seed_evaluation
from raytrain.engine.objectives.metrics import EvalMetrics
from raytrain.engine.objectives.objective import Objective
from raytrain.engine.objectives.scoring import against_fusing
from raytrain.inference.trained import TrainedModel
from raytrain.parallel.build import draws_for
from raytrain.parallel.dropout.calibration import axes_of, obstacles
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.dropout.observation import Observation
from raytrain.parallel.executor import running
from raytrain.parallel.fused_head import FusedHead
from raytrain.parallel.mesh import ALONE
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import is_same_content, validation_content
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch, concatenated

SECTIONS = ("data", "loss", "eval", "train", "performance")
_SAMPLING = ("val_fraction", "val_tolerance", "packing", "shuffle", "collate", "workers", "prepare_on")
"""Keys of `data` that have no part in its fingerprint."""


@dataclass(frozen=True)
class Evaluated:
    run: str
    step: int
    samples: int
    metrics: dict[str, float]
    warnings: list[str]


Measure = Callable[[TrainedModel, Experiment, SampleSource, DataSummary, Means], dict[str, float]]


def evaluate(
    trained: TrainedModel, paths: Sequence[str], keys: Sequence[str], means: Means, measure: Measure
) -> Evaluated:
    """On the run's own validation data, or on all of the files at `paths`. `keys` are those that were overridden."""
    experiment = _on(trained.experiment, paths) if paths else trained.experiment
    with working_in(experiment.working_dir):
        source, data = prepare_validation(experiment, means, trained.tokenizer, trained.description)
        if not paths and not any(_changes_content(key, experiment) for key in keys):
            _check_is_the_runs(trained.run, data)
        batches = Batches(source, experiment)
        if not batches.val_samples:
            raise InputError(f"{trained.run} has no validation data. Name some with --data, or with overrides.")
        metrics = measure(trained, experiment, source, data, means)
    return Evaluated(str(trained.run), trained.checkpoint.step, batches.val_samples, metrics, list(data.warnings))


def in_this_process(
    trained: TrainedModel, experiment: Experiment, source: SampleSource, data: DataSummary, means: Means
) -> dict[str, float]:
    batches, longest = Batches(source, experiment), trained.description.get("longest_sample", data.longest_sample)
    try:
        return _measure(trained, experiment, batches, longest, means.progress("evaluating", batches.val_batches))
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"The evaluation failed:\n{user_traceback(error)}") from None


def precision_of(trained: TrainedModel, experiment: Experiment) -> Precision:
    attempt, stated = trained.run.last_attempt(), experiment.performance.precision
    assert attempt
    return attempt["choices"]["performance.precision"] if stated == "auto" else stated


def _changes_content(key: str, experiment: Experiment) -> bool:
    if key == "data.seq_len":
        return experiment.data.ends_at_last_label or bool(experiment.data.task)  # they are cut as they are tokenized
    return key.partition(".")[0] == "data" and key.removeprefix("data.") not in _SAMPLING


def _check_is_the_runs(run: RunFolder, data: DataSummary) -> None:
    stored = validation_content(run.info(), has_files_of_its_own=any(part.val for part in data.parts))
    if stored is not None and not is_same_content(stored, data.val_fingerprint):
        example = "--data FILE" if data.parts else "an override, such as data.args.path=FILE"
        raise InputError(
            f"The data of {run} has changed since it was trained, so this would not measure its validation samples. "
            f"Restore the data, or name what is to be measured with {example}."
        )


def _on(experiment: Experiment, paths: Sequence[str]) -> Experiment:
    if not (data := experiment.data).parts:
        raise InputError("This run's data is not read from files. Change it with overrides, such as data.args.path=...")
    named = [path if "://" in path else str(Path(path).expanduser().absolute()) for path in paths]
    reading = {key: getattr(data, key) for key in ("format", "encoding", "columns")}
    origin = dict(DataOrigin(path=named, val_path=named, **reading))
    return experiment.model_copy(update={"data": data.model_copy(update=origin | {"mix": None})})


@torch.no_grad()
def _measure(
    trained: TrainedModel,
    experiment: Experiment,
    batches: Batches,
    longest: int,
    progress: AbstractContextManager[Callable[[int], None]],
) -> dict[str, float]:
    """`longest` is the length by which the attention kernel is chosen."""
    device = devices.current_device(devices.count_gpus() > 0)
    attempt, spec = trained.run.last_attempt(), trained.load(device)
    assert attempt
    precision = precision_of(trained, experiment)
    may_fuse = experiment.performance.fused_loss and not any(against_fusing(experiment, trained.description, precision))
    layer = trained.description.get("fused_head") if may_fuse else None
    head = (
        FusedHead(spec.module.get_submodule(layer), **trained.description.get("logit_changes", {})) if layer else None
    )
    size = attempt["choices"]["parallel.micro_batch_size"]
    draws = draws_for(spec, experiment, device)
    objective = Objective.of_whole_model(experiment, trained.description, head, draws, device)
    eval_metrics, discarded = EvalMetrics(objective), EvalMetrics(objective)

    def score(metrics: EvalMetrics, batch: Batch, at_once: int | None = None) -> None:
        outputs = []
        for microbatch in batch.split(at_once or batch.size):
            adapted = spec.adapt(microbatch)
            with running(device, precision, head, adapted), draws.running(adapted):
                outputs.append(spec.module(*adapted.args, **adapted.kwargs))
            if not attempt.get("gathers_outputs"):
                metrics.update(outputs.pop(), microbatch)
        if outputs:
            metrics.update(concatenated(outputs), batch)

    kernel = devices.attention_kernel(device, precision, longest)
    with progress as on_done, kernel, devices.tf32(device, experiment.performance.tf32):
        if experiment.train.exact_dropout and (experiment.reads_logits or not spec.draws_only_in_dropout):
            _calibrate(draws, partial(score, discarded), batches.val(0).rows(0, size).to(device))
        for number in range(batches.val_batches):
            batch = batches.val(number).to(device)  # this seeds the generators too
            seed_evaluation(experiment.seed, number, draws, device)
            score(eval_metrics, batch, size)
            on_done(1)
    return eval_metrics.compute(None)


def _calibrate(draws: Draws, score: Callable[[Batch], None], microbatch: Batch) -> None:
    """Let what is drawn even in evaluation, such as a VAE's noise, follow the samples as it did in the run."""

    def observe(batch: Batch) -> Observation:
        with draws.observing() as observation:
            score(batch)
        return observation

    few = twice = observe(microbatch)
    if not few.uses_generators and not any(seen.is_live for seen in few.draws.values()):
        return
    with suppress(Exception):  # its code may take only this many samples
        twice = observe(microbatch.resized(2 * microbatch.size))
    if not any(obstacles(few, twice, microbatch.size, ())):
        draws.activate(axes_of(few, twice, microbatch.size, ALONE, lambda: few))
