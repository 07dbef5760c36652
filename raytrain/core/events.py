"""What rank 0 tells the driver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Started:
    """The workers are ready, with the state after `step`. Anything recorded for later steps is void."""

    step: int


@dataclass(frozen=True)
class Metrics:
    step: int
    values: dict[str, float]


@dataclass(frozen=True)
class CheckpointWritten:
    """All ranks have written their tensors. The driver commits them, with the `state` that is not tensors."""

    step: int
    state: dict[str, Any]


@dataclass(frozen=True)
class Caution:
    text: str


Event = Started | Metrics | CheckpointWritten | Caution
Send = Callable[[Event], None]
