"""A model, with what the parallel layer must know to spread it over workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Size, Tensor, nn


@dataclass(frozen=True)
class Blueprint:
    module: nn.Module

    initial_value: Callable[[str, Size], Tensor] | None = None
    """Gives a whole parameter from its name and shape, for a module built on the meta device.

    Such a module's buffers are filled by its submodules' `reset_buffers()`.
    """

    chain: tuple[str, ...] = ()
    """The submodules that the forward pass runs one after another, each on the last one's output."""

    blocks: tuple[str, ...] = ()
    """The repeated layers. They are compiled one by one, so that they share a graph, and stages begin at them."""


def materialize(blueprint: Blueprint, parts: Sequence[nn.Module], device: torch.device) -> None:
    """Give some parts of the model their initial values, on the device."""
    held = nn.ModuleList(parts)
    if blueprint.initial_value:
        wanted = set(held.parameters())
        for name, weight in blueprint.module.named_parameters():
            if weight in wanted:
                value = blueprint.initial_value(name, weight.shape).to(device)
                # Swapping keeps the object, and with it every tie to this weight.
                torch.utils.swap_tensors(weight, nn.Parameter(value, weight.requires_grad))
        for module in held.modules():
            if reset_buffers := getattr(module, "reset_buffers", None):
                reset_buffers()
    held.to(device)
