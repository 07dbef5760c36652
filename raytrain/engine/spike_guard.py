"""Telling a loss spike. All ranks see the same loss, so they stop together."""

import math
from collections import deque
from itertools import pairwise
from statistics import median

from raytrain.config.schema.learning import Train

_WINDOW, _RECENT, _FEWEST = 32, 8, 4
_LEAST_RISE = 0.25
"""Of the loss itself, for one that has hardly moved."""


class LossSpikeError(Exception):
    """Its arguments are the step and its loss. The step's update has not been applied."""


class SpikeGuard:
    """It goes by changes from step to step, since the spread of a loss that still falls fast would hide a spike."""

    def __init__(self, config: Train) -> None:
        self._config = config
        self.losses: deque[float] = deque(maxlen=_WINDOW)

    def check(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            if self._config.on_non_finite == "stop":
                raise LossSpikeError(step, loss)
            return
        if len(self.losses) >= _FEWEST:
            level, change = median([*self.losses][-_RECENT:]), median(abs(b - a) for a, b in pairwise(self.losses))
            if loss - level > max(self._config.spike_threshold * change, _LEAST_RISE * abs(level)) > 0:
                raise LossSpikeError(step, loss)
        self.losses.append(loss)
