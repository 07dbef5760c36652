"""A model, with what the parallel layer must know to spread it over workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Size, Tensor, nn

from raytrain.core.batch import Batch
from raytrain.core.module_tensors import ModuleTensors


@dataclass(frozen=True)
class Blueprint:
    module: nn.Module

    initial_value: Callable[[str, Size], Tensor] | None = None
    """Gives a whole parameter from its name and shape, for a module built on the meta device.

    Such a module's buffers are filled by its submodules' `reset_buffers()`.
    """

    blocks: tuple[str, ...] = ()
    """The repeated layers: the units of sharding, recomputation and compilation."""

    chain: tuple[str, ...] = ()
    """If the forward pass only runs submodules one after another, each on the last one's output: those."""

    tensor_plan: Mapping[str, str] = field(default_factory=dict)
    """How tensor parallelism splits it, in the form of `parallel.tensor_plan`."""

    attention_heads: tuple[int, ...] = ()
    """The head counts that the tensor-parallel degree must divide."""

    attention_width: int = 0
    """The width of the queries, added up over the layers of a causal transformer."""

    adapt: Callable[[Batch], Batch] = lambda batch: batch
    """Adds the inputs that the model needs and the data does not have."""

    new_head: tuple[str, ...] = ()
    """A classifier's own layers, which are trained whole even beside adapters."""

    description: Mapping[str, Any] = field(default_factory=dict)
    """Its sizes and its task, as JSON values."""

    @property
    def is_built_in(self) -> bool:
        return self.initial_value is not None

    def initial(self, name: str, tensor: Tensor) -> Tensor:
        """The whole initial value of one of the module's parameters or buffers."""
        return self.initial_value(name, tensor.shape) if self.initial_value and tensor.is_meta else tensor.detach()

    def fill_buffers(self) -> None:
        for module in self.module.modules() if self.is_built_in else ():
            if reset_buffers := getattr(module, "reset_buffers", None):
                reset_buffers()

    def whole(self, device: torch.device) -> nn.Module:
        """The module with all its initial values, on one device."""
        self.fill_buffers()
        tensors = ModuleTensors(self.module)
        for name in tensors:
            old = tensors[name]
            # A pretrained value is a view of its file, and may be of another type.
            tensors.assign(name, self.initial(name, old).to(device, old.dtype, copy=old.is_meta).contiguous())
        return self.module
