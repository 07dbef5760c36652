"""Linear layers, as tensor parallelism and zero-bubble schedules both need to take them apart."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

Multiply = Callable[[Tensor, Tensor, bool], Tensor]
"""Takes the input, the weight, and whether that is stored as inputs x outputs."""


def is_linear(module: nn.Module) -> bool:
    """Whether the module is known to compute `x @ weight + bias`, and nothing else."""
    is_plain = type(module).forward is nn.Linear.forward or is_transposed(module)
    return is_plain and isinstance(module.weight, nn.Parameter)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` in transformers is a linear layer that stores its weight the other way round."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def base_of(module: Any) -> Any:
    """The layer within one to which peft has added a low-rank adapter."""
    return module.base_layer if hasattr(module, "lora_A") else module


def multiply(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return x @ weight if transposed else F.linear(x, weight)


class Projection:
    """A linear layer's forward pass in its two steps. It reads the layer's weights anew each time, as FSDP needs."""

    def __init__(self, layer: Any, multiply: Multiply) -> None:
        self.layer, self._multiply, self._transposed = base_of(layer), multiply, is_transposed(base_of(layer))
        self.adapted: Any = None if self.layer is layer else layer

    def product(self, x: Tensor) -> Tensor:
        product, adapted = self._multiply(x, self.layer.weight, self._transposed), self.adapted
        for name in adapted.lora_A if adapted else ():
            narrow = adapted.lora_A[name](adapted.lora_dropout[name](x))
            product = product + adapted.lora_B[name](narrow) * adapted.scaling[name]
        return product

    def with_bias(self, product: Tensor) -> Tensor:
        return product if self.layer.bias is None else product + self.layer.bias.to(product.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.with_bias(self.product(x))
