"""The events that ranks send to the driver, and their link to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict


class Checksum(TypedDict):
    """Of a file that a rank has written."""

    bytes: int
    sha256: str


@dataclass(frozen=True)
class Placed:
    nodes: tuple[str, ...]
    """Each rank's node."""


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
    files: dict[str, Checksum]
    state: dict[str, Any]


@dataclass(frozen=True)
class Converged:
    """The run is finished at this step, short of its last, since what it monitors no longer improves."""

    step: int


@dataclass(frozen=True)
class Spiked:
    """The workers have ended short of this step, whose loss is a spike. All of their checkpoints are written."""

    step: int
    loss: float


@dataclass(frozen=True)
class Straggling:
    """Which worker keeps the others waiting, if any, and for what share of the time."""

    rank: int | None
    host: str = ""
    share: float = 0.0


@dataclass(frozen=True)
class TimeSpent:
    """Rank 0's seconds since `Started`, by purpose."""

    seconds: dict[str, float]


@dataclass(frozen=True)
class Operator:
    """In one step, and without the operators that it calls."""

    name: str
    calls: float
    seconds: float
    share: float


@dataclass(frozen=True)
class Profiled:
    rank: int
    steps: range
    operators: tuple[Operator, ...]
    """The costliest first."""

    def table(self) -> list[str]:
        lines = [f"{o.share:6.1%} {1e3 * o.seconds:10.3f} {o.calls:7.4g}  {o.name[:100]}" for o in self.operators]
        return [f"{'share':>6} {'ms a step':>10} {'calls':>7}  operator", *lines]


@dataclass(frozen=True)
class WholeBatch:
    """The model or the loss looks across samples, so each worker takes its share as one microbatch."""

    micro_batch_size: int
    gathers_outputs: bool
    """Whether the loss sees the outputs of all workers."""


GENERATIONS, CONFUSION_MATRIX = "generations", "confusion-matrix"


@dataclass(frozen=True)
class Table:
    """Of an evaluation. It comes before that step's metrics."""

    step: int
    name: str
    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Generated:
    token: int


@dataclass(frozen=True)
class WarningEvent:
    text: str


Event = (
    Placed
    | Started
    | Metrics
    | CheckpointWritten
    | Converged
    | Spiked
    | Straggling
    | TimeSpent
    | Profiled
    | WholeBatch
    | Table
    | Generated
    | WarningEvent
)
Send = Callable[[Event], None]


@dataclass(frozen=True)
class DriverLink:
    """A rank's way to the driver. Only `await_decision` waits."""

    send: Send
    wants_stop: Callable[[], bool] = lambda: False
    """Whether the driver has asked the ranks to save and end."""
    advance: Callable[[int], None] = lambda _step: None
    """Say that this rank is not stuck: it has finished a step, or a batch of that step's evaluation."""
    await_decision: Callable[[], bool] = lambda: False
    """`wants_stop`, once the driver has seen all that was sent."""
