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


def multiply(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return x @ weight if transposed else F.linear(x, weight)


class Projection:
    """A linear layer's forward pass in its two steps. It reads the layer's weights anew each time, as FSDP needs."""

    def __init__(self, layer: Any, multiply: Multiply) -> None:
        self.layer, self._multiply, self._transposed = layer, multiply, is_transposed(layer)

    def product(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.layer.weight, self._transposed)

    def with_bias(self, product: Tensor) -> Tensor:
        return product if self.layer.bias is None else product + self.layer.bias.to(product.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self.with_bias(self.product(x))
