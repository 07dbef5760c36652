"""A trained model's validation metrics, in this process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from raytrain.config.schema.data import Files, Origin
from raytrain.config.schema.experiment import Experiment
from raytrain.core import devices
from raytrain.core.errors import InputError, RaytrainError, user_traceback
from raytrain.core.usercode import working_in
from raytrain.data.batches import Batches
from raytrain.data.prepare import NOTHING_PREPARED, tokenize
from raytrain.data.sources import open_source
from raytrain.data.tokenizing import Means
from raytrain.engine.losses import build_loss
from raytrain.engine.measures import Measures
from raytrain.engine.scoring import FusedOutput, WholeOutput
from raytrain.parallel.executor import running
from raytrain.parallel.fused_head import FusedHead
from raytrain.runs.folder import RunFolder
from raytrain.tools.trained import Trained

_SECTIONS = ("data", "loss", "eval", "train", "performance")


@dataclass(frozen=True)
class Evaluated:
    run: str
    step: int
    samples: int
    metrics: dict[str, float]
    warnings: list[str]


def evaluate(run: RunFolder, which: str, paths: Sequence[str], overrides: Sequence[str], means: Means) -> Evaluated:
    """On the run's own validation data, or on all of the files at `paths`."""
    for key in (override.partition("=")[0].strip() for override in overrides):
        if key.partition(".")[0] not in ("data", "loss", "eval", "performance") or key == "data.tokenizer":
            raise InputError(f"`{key}` cannot be changed here. Give overrides of data, loss, eval or performance.")
    trained = Trained.of(run, which, _SECTIONS, overrides)
    experiment = _on(trained.experiment, paths) if paths else trained.experiment
    with working_in(experiment.working_dir):
        data = NOTHING_PREPARED
        if isinstance(experiment.data, Files):
            data = tokenize(
                experiment, means, trained.tokenizer, for_encoder_decoder=trained.description.get("task") == "seq2seq"
            )
        batches = Batches(open_source(experiment, data), experiment)
        if not batches.val_samples:
            raise InputError(f"{trained.run} has no validation data. Name some with --data, or with overrides.")
        try:
            metrics = _measure(trained, experiment, batches, means.progress("evaluating", batches.val_batches))
        except RaytrainError:
            raise
        except Exception as error:
            raise RaytrainError(f"The evaluation failed:\n{user_traceback(error)}") from None
    return Evaluated(str(trained.run), trained.checkpoint.step, batches.val_samples, metrics, list(data.cautions))


def _on(experiment: Experiment, paths: Sequence[str]) -> Experiment:
    if not isinstance(data := experiment.data, Files):
        raise InputError("This run's data is not read from files. Change it with overrides, such as data.args.path=...")
    named = [path if "://" in path else str(Path(path).expanduser().absolute()) for path in paths]
    reading = {key: getattr(data, key) for key in ("format", "encoding", "columns")}
    origin = dict(Origin(path=named, val_path=named, **reading))
    return experiment.model_copy(update={"data": data.model_copy(update=origin | {"mix": None})})


@torch.no_grad()
def _measure(
    trained: Trained, experiment: Experiment, batches: Batches, progress: AbstractContextManager[Callable[[int], None]]
) -> dict[str, float]:
    device = devices.current_device(devices.count_gpus() > 0)
    attempt, blueprint = trained.run.last_attempt(), trained.load(device)
    assert attempt
    precision = experiment.performance.precision
    precision = attempt["choices"]["performance.precision"] if precision == "auto" else precision
    may_fuse = experiment.performance.fused_loss and not experiment.reads_logits and precision != "fp16"
    layer = trained.description.get("fused_head") if may_fuse else None
    head = FusedHead(blueprint.module.get_submodule(layer)) if layer else None
    measures = Measures(
        experiment, FusedOutput(head) if head else WholeOutput(build_loss(experiment.loss, device)), device
    )
    with progress as on_done:
        for number in range(batches.val_batches):
            for microbatch in batches.val(number).to(device).split(attempt["choices"]["parallel.micro_batch_size"]):
                adapted = blueprint.adapt(microbatch)
                length = microbatch.tokens() // microbatch.size
                with running(device, precision, head, adapted), devices.attention_kernel(device, precision, length):
                    output = blueprint.module(*adapted.args, **adapted.kwargs)
                measures.add(output, microbatch.target)
            on_done(1)
    return measures.metrics(None, of_language=trained.description["is_language_model"])
