"""What the file alone does not show to be wrong, or to have no effect."""

from collections.abc import Iterator

from raytrain.config.layout import ZERO_BUBBLE_SCHEDULES, Degrees
from raytrain.config.loader import blaming, refusal
from raytrain.config.plan import DataSummary
from raytrain.config.rules import Conflict, workable_counts
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import Transformer
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.text import listed
from raytrain.engine.optimizers import updates_parts_alike


def check_against_data(experiment: Experiment, data: DataSummary) -> None:
    model, found = experiment.model, []
    if isinstance(model, Transformer) and model.vocab_size and model.vocab_size < (data.vocab_size or 0):
        found.append(Conflict(("model.vocab_size",), f"is less than the data's {data.vocab_size:,} tokens. Remove it."))
    if experiment.eval.every and not data.val_samples:
        mend = "Set data.val_fraction or data.val_samples, return `val` from your dataset, or set this to null."
        found.append(Conflict(("eval.every",), f"there is no validation data. {mend}"))
    if (experiment.train.overfit_samples or 0) > data.train_samples:
        found.append(Conflict(("train.overfit_samples",), f"the data has {data.train_samples:,} samples. Lower it."))
    if found:
        raise refusal(experiment, *found)


def check_user_code(experiment: Experiment, layout: Degrees) -> None:
    """A misspelt name shows here at once, and not after the workers have started."""
    for key, reference in experiment.references().items():
        with blaming(experiment, key):
            usercode.resolve(reference)
    model, optimizer = experiment.model, experiment.optimizer
    if isinstance(model, UserCode) and (why := usercode.signature_mismatch(usercode.resolve(model.type), **model.args)):
        raise refusal(experiment, Conflict(("model.args", "model.type"), f"{model.type} rejects these: {why}."))

    within_tensors = layout.tensor > 1 or layout.shard > 1
    if isinstance(optimizer, UserCode) and (within_tensors or layout.pipeline > 1):
        with blaming(experiment, "optimizer.type"):
            if not updates_parts_alike(optimizer, within_tensors=within_tensors):
                part = "a part of each tensor" if within_tensors else "only some of the tensors"
                raise InputError(
                    f"on this layout a worker has {part}, and this optimizer then computes another update. "
                    "Use plain data parallelism, or an optimizer that updates each number by itself."
                )


def cautions(experiment: Experiment, layout: Degrees, gpu: bool) -> Iterator[str]:
    """The same file may run on one worker and on many, so a setting that the layout leaves idle is no error."""
    parallel, performance = experiment.parallel, experiment.performance
    idle = {
        "data": ["shard"] * (parallel.shard is True and layout.data == 1),
        "tensor": ["sequence"] * (parallel.sequence is True) + ["tensor_plan"] * bool(parallel.tensor_plan),
        "pipeline": ["schedule"] * (parallel.schedule not in ("1f1b", "auto"))
        + [key for key in ("split", "chunks") if getattr(parallel, key) != "auto"],
    }
    for axis, keys in idle.items():
        if keys and getattr(layout, axis) == 1:
            yield f"With parallel.{axis} at 1 there is no use for {listed([f'parallel.{key}' for key in keys], 'and')}."
    if experiment.scaling.is_elastic and list(workable_counts(dict(experiment))) == [layout.workers]:
        yield f"Of scaling.num_workers, this layout and batch allow only {layout.workers}: it cannot grow or shrink."
    if performance.offload and not gpu:
        yield "performance.offload saves nothing on a CPU: the same copying runs, within the same memory."
    if performance.compile is True and layout.pipeline > 1 and parallel.schedule in ZERO_BUBBLE_SCHEDULES:
        yield f"A compiled backward pass cannot be split, so `{parallel.schedule}` has nothing to fill idle time with."
