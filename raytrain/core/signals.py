"""Ending in good order when told to."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


class Stopped(KeyboardInterrupt):
    """A signal has asked this process to end."""

    def __init__(self, signal: int, result: Any = None, *, reason: str | None = None) -> None:
        super().__init__()
        self.signal, self.reason = signal, reason
        self.result = result
        """Where the run stands, if one had begun."""


@dataclass
class StopRequest:
    signal: int | None = None
    """What has asked for a stop."""
    can_wait: bool = False
    """Whether there is work to save, by someone who looks at `signal`."""
    reason: str | None = None
    """For the run's record, if it is more than that someone asked."""

    def ask(self, number: int) -> None:
        """Only Ctrl-C grows impatient: a supervisor may well send one SIGTERM to the process and one to its group."""
        is_impatient = self.signal is not None and number == signal.SIGINT
        if is_impatient or not self.can_wait:
            raise Stopped(number)
        self.signal = self.signal or number


@contextmanager
def stopping_on_signals(request: StopRequest | None = None) -> Iterator[StopRequest]:
    """Hand Ctrl-C, SIGTERM and a closed terminal to a request. Unless it can wait, they unwind the stack."""
    asked = request or StopRequest()
    is_main_thread = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda number, _frame: asked.ask(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if is_main_thread and signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def keeping_handler(number: int) -> Iterator[None]:
    """Put a signal's handler back, if the block replaces it."""
    handler = signal.getsignal(number)
    try:
        yield
    finally:
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)
