"""Carries rank 0's events to the driver. `ray.train.report` cannot: it makes all workers wait for the controller."""

from raytrain.core.events import Event


class Mailbox:
    """A Ray actor, so one sender's events keep their order. This module imports little, to start quickly."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def post(self, event: Event) -> None:
        self._events.append(event)

    def collect(self) -> list[Event]:
        events, self._events = self._events, []
        return events
