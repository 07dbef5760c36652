"""Ending in good order when told to."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(KeyboardInterrupt):
    """A signal has asked this process to end."""

    def __init__(self, signal: int, result: Any = None) -> None:
        super().__init__()
        self.signal = signal
        self.result = result
        """Where the run stands, if one had begun."""


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Let SIGTERM and a closed terminal unwind the stack as Ctrl-C does, so that what was started is removed."""

    def stop(number: int, _frame: Any) -> None:
        raise Stopped(number)

    numbers = [signal.SIGTERM, signal.SIGHUP] if threading.current_thread() is threading.main_thread() else []
    # A signal that is ignored, as under nohup, stays so.
    before = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
