"""Feeding a tracker in the background, so that it can neither slow a run nor end it."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from raytrain.runs.folder import Status
from raytrain.runs.record import Line

_SEND_EVERY_S = 1.0
_RETRY_EVERY_S = 10.0
_LAST_CHANCE_S = 30.0


class Tracker(Protocol):
    """Any method may raise, and is then called again later."""

    name: str

    def open(self) -> None:
        """Create or find the run's counterpart, and learn which steps it holds."""

    def log(self, lines: Sequence[Line]) -> None:
        """Add the values that it does not hold yet."""

    def finish(self, status: Status) -> None: ...


class Mirror:
    def __init__(self, tracker: Tracker, warn: Callable[[str], None]) -> None:
        self._tracker, self._warn = tracker, warn
        self._incoming: queue.SimpleQueue[Line] = queue.SimpleQueue()
        self._pending: list[Line] = []
        self._status: Status | None = None
        self._ending = threading.Event()
        self._is_open = self._has_warned = self._is_complete = False
        self._thread = threading.Thread(target=self._run, name=tracker.name, daemon=True)
        self._thread.start()

    def add(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._incoming.put(line)

    def finish(self, status: Status) -> None:
        self._status = status
        self._ending.set()
        self._thread.join(_LAST_CHANCE_S)
        if not self._is_complete:
            self._warn(f"{self._tracker.name} lacks some of this run. metrics.jsonl in the run's folder has it all.")

    def _run(self) -> None:
        while True:
            status = self._status  # read first: all lines were added before it was set
            succeeded = self._send(status)
            if status:
                self._is_complete = succeeded
                return
            self._ending.wait(_SEND_EVERY_S if succeeded else _RETRY_EVERY_S)

    def _send(self, status: Status | None) -> bool:
        while not self._incoming.empty():
            self._pending.append(self._incoming.get())
        try:
            if not self._is_open:
                self._tracker.open()
                self._is_open = True
            self._tracker.log(self._pending)
            self._pending.clear()
            if status:
                self._tracker.finish(status)
        except Exception as error:
            self._is_open = False  # the failed call may have got through, so ask again what is there
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"{self._tracker.name} cannot be written to, and training goes on: {str(error)[:300]}")
        return self._is_open
