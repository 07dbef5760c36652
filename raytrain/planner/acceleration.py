"""Choosing what makes a step faster without changing it: compilation, the fused loss and CUDA graphs."""

from collections.abc import Iterator
from typing import Any

from raytrain.config.layout import ZERO_BUBBLE_SCHEDULES, Degrees
from raytrain.config.loader import refusal
from raytrain.config.plan import DataSummary, Pipeline, TensorSplit
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.core import devices
from raytrain.core.blueprint import Blueprint
from raytrain.core.module_tensors import is_within
from raytrain.planner.survey import Survey

_COMPILING_PAYS_AFTER_S = 300
"""Compiling takes about half a minute and saves a tenth of the time or more."""
_MANY_LOGITS, _MANY_CLASSES = 1 << 22, 1024
_LAUNCH_BOUND_S, _MOST_MICROBATCHES_RECORDED = 0.3, 64
"""A microbatch that takes longer does not keep the GPU waiting, and a graph would only hold memory."""


def choose_compile(
    experiment: Experiment, layout: Degrees, hardware: devices.Hardware, seconds: float | None
) -> tuple[bool, str]:
    wanted = experiment.performance.compile
    if wanted is True and not hardware.can_compile:
        message = "there is no compiler. Install g++ (and Triton, for GPUs), or set this to auto."
        raise refusal(experiment, Conflict(("performance.compile",), message))
    if wanted != "auto":
        return wanted, ""
    if not hardware.can_compile:
        return False, "no compiler was found"
    if layout.pipeline > 1 and experiment.parallel.schedule in ZERO_BUBBLE_SCHEDULES:
        return False, "it would undo this schedule's gain"
    if seconds is None:
        return False, "the model's size is unknown"
    if seconds < _COMPILING_PAYS_AFTER_S:
        return False, "the run is too short to repay it"
    return True, "the run is long enough to repay it"


def choose_fused_head(
    experiment: Experiment,
    survey: Survey | None,
    tensor: TensorSplit | None,
    pipeline: Pipeline | None,
    precision: str,
    tokens: int,
) -> str | None:
    """The output layer that is to be fused with the loss, in microbatches of so many tokens."""
    wanted, classes = experiment.performance.fused_loss, survey.most_classes if survey else 0
    if wanted is False or (wanted == "auto" and (classes < _MANY_CLASSES or classes * tokens < _MANY_LOGITS)):
        return None
    if _is_ruled_out(experiment, "fused_loss", _against_fusing(experiment, survey, tensor, precision)):
        return None
    head = survey.output_layer if survey else None
    assert survey and head
    layer: Any = survey.blueprint.module.get_submodule(head)
    # GPipe keeps each microbatch's gradient of the layer, which is larger than the logits of a few tokens.
    holds_more = pipeline and pipeline.schedule == "gpipe" and tokens < layer.in_features
    does_not_pay = holds_more or layer.out_features < _MANY_CLASSES
    return None if wanted == "auto" and does_not_pay else head


def _against_fusing(
    experiment: Experiment, survey: Survey | None, tensor: TensorSplit | None, precision: str
) -> Iterator[str]:
    if experiment.reads_logits:
        yield "your own loss and metrics need the logits"
    if precision == "fp16":
        yield "its sums would overflow in fp16"
    if not survey or not (head := survey.output_layer):
        yield "no plain nn.Linear was found whose result the model returns untouched, for class labels"
        return
    styles = tensor.styles if tensor else {}
    wrappers = [*survey.blueprint.blocks, *styles, *(tensor.sequence_blocks if tensor else ())]
    if any(is_within(head, other) and other != head for other in wrappers):
        yield f"`{head}` lies within a block"
    if styles.get(head, "logits") not in ("logits", "column_gather"):
        yield f"parallel.tensor_plan splits `{head}` as `{styles[head]}`"


def choose_cuda_graphs(
    experiment: Experiment,
    data: DataSummary,
    blueprint: Blueprint | None,
    workers: int,
    gpu: bool,
    precision: str,
    step_seconds: float,
    microbatches: int,
) -> bool:
    def obstacles() -> Iterator[str]:
        if workers > 1 or not gpu:
            yield "they are for a single worker with a GPU"
        if not (blueprint and blueprint.is_built_in) or isinstance(experiment.loss, UserCode) or experiment.callbacks:
            yield "a replay runs no Python, so they are for built-in models without your own loss or callbacks"
        if precision == "fp16":
            yield "fp16's loss scale changes from step to step"
        if experiment.performance.activation_checkpointing != "none":
            yield "recomputation cannot be recorded"

    wanted = experiment.performance.cuda_graphs
    has_one_shape = not isinstance(experiment.data, UserCode) and data.longest_sample == data.tokens_per_sample
    if wanted is False or _is_ruled_out(experiment, "cuda_graphs", obstacles()):
        return False
    pays = step_seconds / microbatches < _LAUNCH_BOUND_S and microbatches <= _MOST_MICROBATCHES_RECORDED
    return wanted is True or (has_one_shape and pays)


def _is_ruled_out(experiment: Experiment, key: str, obstacles: Iterator[str]) -> bool:
    """What has been asked for is refused instead."""
    reason = next(obstacles, None)
    if reason and getattr(experiment.performance, key) is True:
        raise refusal(experiment, Conflict((f"performance.{key}",), f"{reason}. Set it to auto or false."))
    return reason is not None
