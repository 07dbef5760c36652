"""Choosing what makes a step faster without changing it: compilation, the fused loss and CUDA graphs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from raytrain.config.layout import Layout
from raytrain.config.loader import refusal
from raytrain.config.plan import DataSummary, OutputLayer, TensorSplit
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.core.hub import import_extra
from raytrain.engine.objectives.scoring import against_fusing
from raytrain.parallel.float8 import float8_layers
from raytrain.planner.model_analysis import ModelAnalysis
from raytrain.tensors import devices
from raytrain.tensors.module_tensors import is_within
from raytrain.tensors.weight_formats import FP32, AsStored

_COMPILING_PAYS_AFTER_S = 300
"""Compiling takes about half a minute and saves a tenth of the time or more."""
_MANY_LOGITS, _MANY_CLASSES = 1 << 22, 1024
_LAUNCH_BOUND_S, _MOST_MICROBATCHES_RECORDED = 0.05, 64
"""A microbatch whose matrix products take longer does not keep the GPU waiting, and a graph would only hold memory."""


@dataclass(frozen=True)
class Acceleration:
    compile: bool
    compile_reason: str
    fused_head: OutputLayer | None
    """The output layer that is to be fused with the loss."""
    cuda_graphs: bool


@dataclass
class Accelerator:
    experiment: Experiment
    data: DataSummary
    analysis: ModelAnalysis | None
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
        if performance.compile is True and self.analysis and self.analysis.spec.quantized:
            message = "quantized weights cannot be compiled. Set this to auto, or remove model.quantize."
            raise refusal(self.experiment, Conflict(("performance.compile", "model.quantize"), message))
        if performance.float8 and (reason := next(self._against_float8(), None)):
            raise refusal(self.experiment, Conflict(("performance.float8",), f"{reason}, or set this to false."))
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
        if self.gpu and self.experiment.performance.float8:
            return True, "float8 gains nothing without it"
        if self._widens_frozen_weights:
            return False, "it would keep copies of the frozen weights"
        if layout.is_zero_bubble:
            return False, "it would undo this schedule's gain"
        if not self.analysis:
            return False, "the model's size is unknown"
        if self.step_seconds * self.steps < _COMPILING_PAYS_AFTER_S:
            return False, "the run is too short to repay it"
        return True, "the run is long enough to repay it"

    @cached_property
    def _widens_frozen_weights(self) -> bool:
        formats = self.analysis.spec.frozen_base.values() if self.analysis else ()
        return any(one not in (FP32, AsStored(devices.dtype_of(self.precision))) for one in formats)

    def _fused_head(self, layout: Layout) -> OutputLayer | None:
        wanted, analysis = self.experiment.performance.fused_loss, self.analysis
        tokens, classes = (
            layout.micro_batch_size * max(self.data.longest_sample, self.data.tokens_per_sample, 1),
            analysis.most_classes if analysis else 0,
        )
        if wanted is False or (wanted == "auto" and (classes < _MANY_CLASSES or classes * tokens < _MANY_LOGITS)):
            return None
        if self._against_fusing_anywhere():
            return None
        assert analysis and analysis.output_layer
        layer: Any = analysis.spec.module.get_submodule(analysis.output_layer.name)
        # GPipe keeps each microbatch's gradient of the layer, which is larger than the logits of a few tokens.
        holds_more = layout.degrees.pipeline > 1 and layout.schedule == "gpipe" and tokens < layer.in_features
        does_not_pay = holds_more or layer.out_features < _MANY_CLASSES
        # A user's own code may change its scale from step to step, which one trace does not show.
        head = analysis.output_layer
        may_change = isinstance(self.experiment.model, UserCode) and head != OutputLayer(head.name)
        return None if wanted == "auto" and (does_not_pay or may_change) else head

    def _against_fusing(self, tensor: TensorSplit | None) -> Iterator[str]:
        yield from against_fusing(
            self.experiment, self.analysis.spec.description if self.analysis else {}, self.precision
        )
        if not self.analysis or not self.analysis.output_layer:
            yield "no plain nn.Linear was found whose result the model returns untouched, scaled or capped, for labels"
            return
        head, styles = self.analysis.output_layer.name, tensor.styles if tensor else {}
        wrappers = [*self.analysis.spec.blocks, *styles, *(tensor.sequence_blocks if tensor else ())]
        if any(is_within(head, other) and other != head for other in wrappers):
            yield f"`{head}` lies within a block"
        if styles.get(head, "logits") not in ("logits", "column_gather"):
            yield f"parallel.tensor_plan splits `{head}` as `{styles[head]}`"

    def _against_float8(self) -> Iterator[str]:
        import_extra("torchao", "performance.float8")
        if self.precision != "bf16":
            yield f"it goes with bf16, and this run has {self.precision}. Set performance.precision to bf16"
        if self.gpu and not self.hardware.has_float8:
            yield f"{self.hardware.name} has no float8 products. Use GPUs from Ada or Hopper on"
        if self.analysis and not any(float8_layers(self.analysis.spec)):
            yield "it is for the linear layers within repeated blocks, and this model has none. Use another model"

    def _cuda_graphs(self, layout: Layout) -> bool:
        experiment, data = self.experiment, self.data
        wanted, microbatches = (
            experiment.performance.cuda_graphs,
            layout.microbatches(experiment.train.global_batch_size),
        )
        if wanted is False or any(self._against_graphs(layout)):
            return False
        has_one_shape = bool(experiment.data.sequence_length) and data.longest_sample == data.tokens_per_sample
        pays = self.step_seconds / microbatches < _LAUNCH_BOUND_S and microbatches <= _MOST_MICROBATCHES_RECORDED
        return wanted is True or (has_one_shape and pays)

    def _against_graphs(self, layout: Layout) -> Iterator[str]:
        experiment = self.experiment
        if layout.degrees.workers > 1 or not self.gpu:
            yield "they are for a single worker with a GPU"
        is_capturable = self.analysis and self.analysis.spec.is_capturable
        if getattr(experiment.model, "quantize", None):
            yield "quantized weights cannot be recorded"
        if not is_capturable or isinstance(experiment.loss, UserCode) or experiment.callbacks:
            yield "a CUDA graph runs no Python, so they are for built-in models without your own loss or callbacks"
        if not experiment.loss.is_supervised:
            yield f"`{experiment.loss.type}` reads values between its passes"
        if self.precision == "fp16":
            yield "fp16's loss scale changes from step to step"
        if layout.activation_checkpointing != "none":
            yield "activation checkpointing cannot be recorded"
