"""Applying gradients to the pieces of the weights that a rank holds."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from raytrain.config.schema.learning import Optimizer
from raytrain.core import devices
from raytrain.engine.optimizers import build_optimizer
from raytrain.parallel.weights import HeldWeight


class Updater:
    """The optimizer sees plain tensors on any layout: the weights themselves, their shards, or copies on the host."""

    def __init__(
        self, config: Optimizer, weights: Mapping[str, HeldWeight], device: torch.device, offload: bool
    ) -> None:
        self._weights, self._device, self._offload = weights, device, offload
        self.targets = {
            name: self._target(weight) for name, weight in weights.items() if weight.parameter.requires_grad
        }
        self._host_gradients = {name: devices.host_copy(weights[name].piece.tensor) for name in self.targets if offload}
        # torch's optimizers refuse an empty list, which is what a wholly frozen stage has.
        self.optimizer = build_optimizer(config, list(self.targets.values()) or [nn.Parameter(torch.empty(0))])

    @torch.no_grad()
    def step(self) -> None:
        for name, target in self.targets.items():
            if target is not self._weights[name].parameter:
                target.grad = self._gradient_for(name)
        if self._offload:
            devices.wait_for(self._device)
        self.optimizer.step()
        for name, target in self.targets.items():
            if self._offload:
                self._weights[name].piece.tensor.copy_(target, non_blocking=True)
            if target is not self._weights[name].parameter:
                target.grad = None  # or this step's gradients would stay in memory beside the next one's

    @torch.no_grad()
    def reload(self) -> None:
        """Take note that the weights have been set from outside."""
        for name, target in self.targets.items() if self._offload else ():
            target.copy_(self._weights[name].piece.tensor)

    def _target(self, weight: HeldWeight) -> nn.Parameter:
        if self._offload:
            return nn.Parameter(devices.host_copy(weight.piece.tensor))
        return nn.Parameter(weight.piece.tensor) if weight.is_sharded else weight.parameter

    def _gradient_for(self, name: str) -> Tensor | None:
        gradient = self._weights[name].gradient()
        if gradient is None or not self._offload:
            return gradient
        return self._host_gradients[name].copy_(gradient, non_blocking=True)
