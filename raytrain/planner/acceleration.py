"""Choosing what makes a step faster without changing it: compilation, the fused loss and CUDA graphs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from raytrain.config.layout import Layout
from raytrain.config.loader import refusal
from raytrain.config.plan import DataSummary, TensorSplit
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.data import Sequences
from raytrain.config.schema.experiment import Experiment
from raytrain.core import devices
from raytrain.core.module_tensors import is_within
from raytrain.planner.survey import Survey

_COMPILING_PAYS_AFTER_S = 300
"""Compiling takes about half a minute and saves a tenth of the time or more."""
_MANY_LOGITS, _MANY_CLASSES = 1 << 22, 1024
_LAUNCH_BOUND_S, _MOST_MICROBATCHES_RECORDED = 0.05, 64
"""A microbatch whose matrix products take longer does not keep the GPU waiting, and a graph would only hold memory."""


@dataclass(frozen=True)
class Acceleration:
    compile: bool
    compile_reason: str
    fused_head: str | None
    """The output layer that is to be fused with the loss."""
    cuda_graphs: bool


@dataclass
class Accelerator:
    experiment: Experiment
    data: DataSummary
    survey: Survey | None
    hardware: devices.Hardware
    gpu: bool
    precision: str
    step_seconds: float
    """Roughly, on any layout."""
    steps: int

    def __post_init__(self) -> None:
        self._against_fusing_anywhere = cache(lambda: next(self._against_fusing(None), None))

    def suited_to(self, layout: Layout) -> Acceleration:
        """Quick enough to ask of every layout in a search. It refuses nothing."""
        head = self._fused_head(layout)
        return Acceleration(*self._compile(layout), head, self._cuda_graphs(layout))

    def chosen_for(self, layout: Layout, tensor: TensorSplit | None) -> Acceleration:
        """What has been asked for and cannot be had is refused."""
        performance, found = self.experiment.performance, self.suited_to(layout)
        if performance.compile is True and not self.hardware.can_compile:
            message = "there is no compiler. Install g++ (and Triton, for GPUs), or set this to auto."
            raise refusal(self.experiment, Conflict(("performance.compile",), message))
        obstacles = {
            "fused_loss": self._against_fusing(tensor)
            if found.fused_head or performance.fused_loss is True
            else iter(()),
            "cuda_graphs": self._against_graphs(layout),
        }
        reasons = {key: next(against, None) for key, against in obstacles.items()}
        for key, reason in reasons.items():
            if reason and getattr(performance, key) is True:
                raise refusal(self.experiment, Conflict((f"performance.{key}",), f"{reason}. Set it to auto or false."))
        return replace(found, fused_head=None) if reasons["fused_loss"] else found

    def _compile(self, layout: Layout) -> tuple[bool, str]:
        if (wanted := self.experiment.performance.compile) != "auto":
            return wanted, ""
        if not self.hardware.can_compile:
            return False, "no compiler was found"
        if layout.is_zero_bubble:
            return False, "it would undo this schedule's gain"
        if not self.survey:
            return False, "the model's size is unknown"
        if self.step_seconds * self.steps < _COMPILING_PAYS_AFTER_S:
            return False, "the run is too short to repay it"
        return True, "the run is long enough to repay it"

    def _fused_head(self, layout: Layout) -> str | None:
        wanted, survey = self.experiment.performance.fused_loss, self.survey
        tokens, classes = (
            layout.micro_batch_size * max(self.data.longest_sample, 1),
            survey.most_classes if survey else 0,
        )
        if wanted is False or (wanted == "auto" and (classes < _MANY_CLASSES or classes * tokens < _MANY_LOGITS)):
            return None
        if self._against_fusing_anywhere():
            return None
        assert survey and survey.output_layer
        layer: Any = survey.blueprint.module.get_submodule(survey.output_layer)
        # GPipe keeps each microbatch's gradient of the layer, which is larger than the logits of a few tokens.
        holds_more = layout.degrees.pipeline > 1 and layout.schedule == "gpipe" and tokens < layer.in_features
        does_not_pay = holds_more or layer.out_features < _MANY_CLASSES
        return None if wanted == "auto" and does_not_pay else survey.output_layer

    def _against_fusing(self, tensor: TensorSplit | None) -> Iterator[str]:
        if self.experiment.reads_logits:
            yield "your own loss and metrics need the logits"
        if self.precision == "fp16":
            yield "its sums would overflow in fp16"
        if not self.survey or not (head := self.survey.output_layer):
            yield "no plain nn.Linear was found whose result the model returns untouched, for class labels"
            return
        styles = tensor.styles if tensor else {}
        wrappers = [*self.survey.blueprint.blocks, *styles, *(tensor.sequence_blocks if tensor else ())]
        if any(is_within(head, other) and other != head for other in wrappers):
            yield f"`{head}` lies within a block"
        if styles.get(head, "logits") not in ("logits", "column_gather"):
            yield f"parallel.tensor_plan splits `{head}` as `{styles[head]}`"

    def _cuda_graphs(self, layout: Layout) -> bool:
        experiment, data = self.experiment, self.data
        wanted, microbatches = (
            experiment.performance.cuda_graphs,
            layout.microbatches(experiment.train.global_batch_size),
        )
        if wanted is False or any(self._against_graphs(layout)):
            return False
        has_one_shape = isinstance(experiment.data, Sequences) and data.longest_sample == data.tokens_per_sample
        pays = self.step_seconds / microbatches < _LAUNCH_BOUND_S and microbatches <= _MOST_MICROBATCHES_RECORDED
        return wanted is True or (has_one_shape and pays)

    def _against_graphs(self, layout: Layout) -> Iterator[str]:
        experiment = self.experiment
        if layout.degrees.workers > 1 or not self.gpu:
            yield "they are for a single worker with a GPU"
        is_built_in = self.survey and self.survey.blueprint.is_built_in
        if not is_built_in or isinstance(experiment.loss, UserCode) or experiment.callbacks:
            yield "a replay runs no Python, so they are for built-in models without your own loss or callbacks"
        if self.precision == "fp16":
            yield "fp16's loss scale changes from step to step"
        if layout.recompute != "none":
            yield "recomputation cannot be recorded"
