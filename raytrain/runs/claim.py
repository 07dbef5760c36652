"""One writer at a time. A claim is a heartbeat, so that of a dead writer lapses by itself."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from raytrain.core.errors import Mishap
from raytrain.core.storage import Location

_BEAT_EVERY_S = 5.0
LAPSES_AFTER_S = 30.0


class ClaimError(Mishap):
    """Another process is the run's writer, so this one must leave its files alone."""


@dataclass(frozen=True)
class Holder:
    machine: str
    pid: int
    began: float
    """When the process began, which tells it from a later one with its id."""
    token: str
    time: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.machine.split()[0]}"

    def is_alive(self) -> bool:
        is_fresh = time.time() - self.time < LAPSES_AFTER_S
        if self.machine != _machine():
            return is_fresh
        try:
            process = psutil.Process(self.pid)
            is_the_same = is_fresh or abs(process.create_time() - self.began) < 1  # Ctrl-Z stops the beat
            return is_the_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return is_fresh and psutil.pid_exists(self.pid)


@dataclass(frozen=True)
class Claim:
    file: Location

    def holder(self) -> Holder | None:
        """The live writer."""
        with suppress(TypeError, ValueError):
            if (holder := self.last_holder()) and holder.is_alive():
                return holder
        return None

    def refuse_if_held(self, run: str) -> None:
        if holder := self.holder():
            raise ClaimError(
                f"{run} is being trained by {holder}. Wait for it, end it with `raytrain stop`, or start another run "
                f"with --fresh. If that process has died, its claim lapses in {LAPSES_AFTER_S:.0f} s."
            )

    @contextmanager
    def held(self, run: str) -> Iterator["Tenure"]:
        us = Holder(_machine(), os.getpid(), psutil.Process().create_time(), uuid.uuid4().hex, time.time())
        if not self.file.create(_encode(us)):
            self.refuse_if_held(run)
            self.file.remove()
            if not self.file.create(_encode(us)):
                raise ClaimError(f"Another process has just begun to train {run}. Wait for it, or use --fresh.")
        tenure, released = Tenure(self, us, run), threading.Event()

        def keep_beating() -> None:
            while not released.wait(_BEAT_EVERY_S):
                with suppress(OSError, ClaimError):  # the writer will meet the same trouble, and report it
                    tenure.confirm()
                    self.file.write(_encode(replace(us, time=time.time())))

        heart = threading.Thread(target=keep_beating, name="claim", daemon=True)
        heart.start()
        try:
            yield tenure
        finally:
            released.set()
            heart.join()
            with suppress(OSError, ClaimError):
                tenure.confirm()
                self.file.remove()

    def last_holder(self) -> Holder | None:
        try:
            return Holder(**json.loads(self.file.read()))
        except (FileNotFoundError, ValueError, TypeError):
            return None


@dataclass(frozen=True)
class Tenure:
    claim: Claim
    holder: Holder
    run: str

    def confirm(self) -> None:
        """A writer that was cut off for long may find that its claim has lapsed, and that another has taken over."""
        stored = self.claim.last_holder()
        if stored and stored.token != self.holder.token:
            raise ClaimError(f"{self.run} has been taken over by {stored}, so this process gives way.")


def _encode(holder: Holder) -> bytes:
    return json.dumps(asdict(holder)).encode()


def _machine() -> str:
    """Where process ids mean the same: containers may share a host name, but not their ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
