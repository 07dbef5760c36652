"""The model spec: a module, with what the parallel layer must know to split it over workers."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn

from raytrain.core.errors import InputError
from raytrain.tensors.batch import Batch
from raytrain.tensors.chunk import Chunk, Values
from raytrain.tensors.lazy_weight import LazyWeight
from raytrain.tensors.mixture import Mixture
from raytrain.tensors.module_tensors import ModuleTensors
from raytrain.tensors.weight_formats import FP32, Nf4, WeightFormat

AROUND_ATTENTION = "around_attention"
"""A layer with this attribute gives it `document_attention` and its arguments, in place of calling that."""


@dataclass(frozen=True)
class ModelSpec:
    module: nn.Module

    initial_value: Callable[[str, Size], Values] | None = None
    """Gives a parameter from its name and shape, for a module whose parameters are on the meta device.

    Buffers that are there too are filled by its submodules' `reset_buffers()`.
    """

    built_whole_because: str = ""
    """Why a `transformers` model has no `initial_value`, so that each worker must build all of it."""

    stored_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """The parameters that the pretrained model's files give, with the type that they have there."""

    frozen_base: Mapping[str, WeightFormat] = field(default_factory=dict)
    """Those of them that are not trained, with how they are held. Checkpoints leave them out."""

    blocks: tuple[str, ...] = ()
    """The repeated layers: the units of sharding, activation checkpointing and compilation."""

    chain: tuple[str, ...] = ()
    """If the forward pass only runs submodules one after another, each on the last one's output: those."""

    tensor_plan: Mapping[str, str] = field(default_factory=dict)
    """How tensor parallelism splits it, in the form of `parallel.tensor_plan`."""

    attention_heads: tuple[int, ...] = ()
    """The head counts that the tensor-parallel degree must divide, that of the queries first."""

    mixture: Mixture | None = None

    attention_width: int = 0
    """The width of the queries, added up over the layers of a causal transformer."""

    adapt: Callable[[Batch], Batch] = lambda batch: batch
    """Adds the inputs that the model needs and the data does not have."""

    new_head: tuple[str, ...] = ()
    """A classifier's own layers, which are trained whole even beside adapters."""

    trained_in_full: tuple[str, ...] = ()
    """Under LoRA: those, and the other modules that are trained whole."""

    vocabulary_layers: tuple[str, ...] = ()
    """The token embedding and the output layer, which have a row for each token."""

    batch_norms: tuple[str, ...] = ()
    """Those that normalise by the batch's statistics in training."""

    frozen_norms: tuple[str, ...] = ()
    """The other batch norms, which use their running statistics and leave them as they are."""

    probe_inputs: Callable[[], dict[str, Tensor]] | None = None
    """Gives small keyword inputs, always the same, on which copies of the model can be compared."""

    description: Mapping[str, Any] = field(default_factory=dict)
    """Its sizes and its task, as JSON values."""

    output_layer: str | None = None
    """The layer whose result the model returns as it is. Where it is not named, a trace looks for it."""

    is_traceable: bool = True
    """Whether a pipeline may trace it, to find places to cut besides those of its `chain`."""

    # Each promise below saves a check or some work. A model that makes none is still trained correctly.

    uses_all_weights: bool = False
    """Every step gives every trained weight a gradient."""

    is_capturable: bool = False
    """Its kernels follow from its input's shape alone, and it never waits for them, as a CUDA graph needs."""

    keeps_samples_apart: bool = False
    """No sample's output depends on another sample."""

    draws_only_in_dropout: bool = False
    """Its only random numbers are dropout masks, and it has none unless one of its `nn.Dropout` layers has a rate."""

    has_document_attention: bool = False
    """Samples that are packed into a row give what they give alone, and their attention costs no more."""

    has_attention_hook: bool = False
    """Given `documents`, it reaches across tokens only through `AROUND_ATTENTION`, where a KV cache can sit."""
    has_sound_probe: bool = False
    """It takes its `probe_inputs`, and if its task is causal, no output depends on a later token."""

    @property
    def is_on_meta(self) -> bool:
        """Whether the module was built without weights, which `initial_value` gives."""
        return self.initial_value is not None

    @property
    def quantized(self) -> list[str]:
        return [name for name, held_as in self.frozen_base.items() if isinstance(held_as, Nf4)]

    def without_base_for(self, names: Container[str]) -> "ModelSpec":
        """For frozen weights whose values a checkpoint gives. They are held in fp32, and saved again."""
        if any(name in names for name in self.quantized):
            raise InputError(
                "model.quantize packs the weights in the pretrained model's files, and the checkpoint has others. "
                "Export its run, and name that folder as model.pretrained."
            )
        return replace(self, frozen_base={name: one for name, one in self.frozen_base.items() if name not in names})

    def initial(self, name: str, part: Chunk) -> Tensor:
        """The initial values of a part of a parameter on the meta device. They may be a view of a file."""
        assert self.initial_value
        return part.within(self.initial_value(name, part.whole))

    def fill_buffers(self) -> None:
        for module in self.module.modules() if self.is_on_meta else ():
            if reset_buffers := getattr(module, "reset_buffers", None):
                reset_buffers()

    def whole(self, device: torch.device, *, compact: bool = False) -> nn.Module:
        """The module with all its initial values, on one device. If `compact`, frozen ones are held as in training."""
        self.fill_buffers()
        tensors = ModuleTensors(self.module)
        for name in tensors:
            old, held_as = tensors[name].detach(), self.frozen_base.get(name, FP32)
            if not old.is_meta:
                value = old.to(device).contiguous()
            elif compact and held_as != FP32:
                held_as.fill(stored := held_as.empty(old.shape, device), self.initial(name, Chunk.all_of(old)))
                value = held_as.as_weight(stored, old.size(-1))
            else:
                value = torch.empty(old.shape, dtype=old.dtype, device=device)
                value.copy_(held_as.rounded(self.initial(name, Chunk.all_of(old))))
            tensors.assign(name, value)
        return self.module

    def lazy(self) -> nn.Module:
        """The module on the CPU, where each matrix is read anew whenever it is used, and not kept."""
        tensors = ModuleTensors(self.module)
        for name in tensors.weights_within([""]):
            if (outline := tensors[name].detach()).is_meta and outline.ndim > 1:
                weight = LazyWeight(partial(self._rows, name, outline), outline.shape, torch.device("cpu"))
                tensors.assign(name, weight)
        return self.whole(torch.device("cpu"))

    def _rows(self, name: str, outline: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        values = self.initial(name, Chunk.all_of(outline).narrow(0, rows.start, rows.stop - rows.start))
        return self.frozen_base.get(name, FP32).rounded(values).to(dtype)
