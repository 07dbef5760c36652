"""Where the driver and the ranks meet. `ray.train.report` would make all workers wait for the controller."""

from dataclasses import dataclass

from raytrain.core.events import Event


@dataclass(frozen=True)
class Stall:
    """A rank that has made no headway for a while."""

    seconds: float
    after_step: int | None
    """None before its first step, when loading and compiling may take any time."""
    stack: str
    waits_for_others: bool


class Mailbox:
    """A Ray actor, so one sender's events keep their order. This module imports little, to start quickly."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._stalls: dict[int, Stall] = {}
        self._wants_stop = False
        self._is_caught_up = True

    def post(self, event: Event) -> None:
        self._events.append(event)
        self._is_caught_up = False

    def verdict(self) -> bool | None:
        """Whether the driver wants a stop. None until it has come back for more, having handled all that was posted."""
        return self._wants_stop if self._is_caught_up else None

    def call_in(self, rank: int, stall: Stall | None) -> bool:
        """Gives whether the driver wants a stop."""
        if stall:
            self._stalls[rank] = stall
        else:
            self._stalls.pop(rank, None)
        return self._wants_stop

    def collect(self, wants_stop: bool) -> tuple[list[Event], dict[int, Stall]]:
        self._wants_stop |= wants_stop
        events, self._events = self._events, []
        self._is_caught_up = not events
        return events, self._stalls
