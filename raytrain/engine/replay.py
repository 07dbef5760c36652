"""Recording a step as CUDA graphs, which two calls then replay.

Unless a model is large, its kernels take less time to run than to launch one by one.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from raytrain.core import devices
from raytrain.core.batch import Batch, tensors_in

T = TypeVar("T")


class Replay(Generic[T]):
    """Records the first batch's shapes. A batch of other shapes is run in the usual way."""

    def __init__(self, weights: Iterable[Tensor], adam: torch.optim.Optimizer | None) -> None:
        """The update is recorded too if it is that of `adam`, of whose settings only the rates may change."""
        self._weights, self._adam = list(weights), adam
        self._inputs: list[Tensor] = []
        self._gradients: list[Tensor | None] = []
        self._rates: list[Tensor] = []
        self._passes: tuple[Callable[[], None], T] | None = None
        self._update: Callable[[], None] | None = None
        self._was_replayed = False

    def passes(self, run: Callable[[Batch], T], batch: Batch) -> T:
        """`run` may change nothing but the gradients. The tensors that it gives are overwritten by the next call."""
        given = tensors_in((batch.args, batch.kwargs, batch.target))
        if self._passes is None:
            self._inputs, self._passes = given, devices.record(lambda: run(batch), warm_up=True)
            self._gradients = [weight.grad for weight in self._weights]
        elif [tensor.shape for tensor in given] != [tensor.shape for tensor in self._inputs]:
            self._was_replayed = False
            return run(batch)

        for place, tensor in zip(self._inputs, given, strict=True):
            place.copy_(tensor)
        for weight, gradient in zip(self._weights, self._gradients, strict=True) if not self._was_replayed else ():
            weight.grad = gradient
        (replay, result), self._was_replayed = self._passes, True
        replay()
        return result

    def update(self, run: Callable[[], None]) -> None:
        """The first update is an ordinary one, since it makes the optimizer's state."""
        if not (self._adam and self._adam.state and self._was_replayed):
            run()
            return
        self._update = self._update or self._record_update(run, self._adam)
        for rate, group in zip(self._rates, self._adam.param_groups, strict=True):
            rate.fill_(group["lr"])
        self._update()

    def _record_update(self, run: Callable[[], None], adam: torch.optim.Optimizer) -> Callable[[], None]:
        """A rate that is a number would be recorded as a constant."""
        usual = [dict(group) for group in adam.param_groups]
        self._rates = [torch.zeros((), device=self._weights[0].device) for _ in usual]
        for group, rate in zip(adam.param_groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        replay, _ = devices.record(run, warm_up=False)
        for group, settings in zip(adam.param_groups, usual, strict=True):
            group.update(settings)
        return replay
