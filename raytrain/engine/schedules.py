"""Learning-rate schedules. They count optimizer steps, so neither workers nor accumulation change their pace."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from raytrain.config.schema.base import UserCode
from raytrain.config.schema.learning import Constant, Cosine, Linear, LrScheduler, Wsd, in_steps
from raytrain.core import usercode
from raytrain.core.errors import InputError


class Schedule(Protocol):
    def advance(self, steps: int = 1) -> None:
        """Set the optimizer's rates to those of a later step."""


def build_schedule(config: LrScheduler, optimizer: Optimizer, total_steps: int) -> Schedule:
    """A user's `type` takes the optimizer and returns a torch scheduler, or returns a factor for each step."""
    if not isinstance(config, UserCode):
        return _Function(optimizer, partial(learning_rate, config, total_steps))

    takes_optimizer = usercode.takes_inputs(usercode.resolve(config.type), config.args, count=1)
    made = usercode.call(config.type, config.args, *([optimizer] if takes_optimizer else []))
    if isinstance(made, ReduceLROnPlateau):
        raise InputError(f"{config.type} follows a metric. Use a schedule that follows from the step alone.")
    if hasattr(made, "step"):
        return _Stepped(made)
    if callable(made):
        return _Function(optimizer, lambda peak, done: peak * made(done))
    raise InputError(f"{config.type} must return a torch LRScheduler, or a function from the steps done to a factor.")


def learning_rate(config: Constant | Linear | Cosine | Wsd, total: int, peak: float, done: int) -> float:
    """The rate of the step that follows `done` steps."""
    warmup = in_steps(config.warmup, total)
    if done < warmup:
        if config.start_lr is None:
            return peak * (done + 1) / warmup
        return config.start_lr + (peak - config.start_lr) * done / warmup
    if isinstance(config, Constant):
        return peak

    begins = max(warmup, total - in_steps(config.decay, total)) if isinstance(config, Wsd) else warmup
    progress = max(done - begins, 0) / max(total - begins, 1)
    left = (1 + math.cos(math.pi * progress)) / 2 if isinstance(config, Cosine) else 1 - progress
    return config.min_lr + (peak - config.min_lr) * left


class _Function:
    def __init__(self, optimizer: Optimizer, rate: Callable[[float, int], float]) -> None:
        self._optimizer, self._rate = optimizer, rate
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._done = 0
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = self._rate(peak, self._done)


class _Stepped:
    """A torch scheduler. A resumed run replays it, since its state may hold any Python object."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def advance(self, steps: int = 1) -> None:
        with warnings.catch_warnings():
            # A replay, and a step that fp16 skips, advance the schedule without the optimizer.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step", UserWarning)
            for _ in range(steps):
                self._scheduler.step()
