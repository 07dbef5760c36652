"""One writer at a time. A claim is a heartbeat, so that of a dead writer lapses by itself."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raytrain.core.errors import RaytrainError
from raytrain.core.storage import Location
from raytrain.runs.documents import encode
from raytrain.runs.folder import RunFolder

_BEAT_EVERY_S = 5.0
LAPSES_AFTER_S = 30.0


def refuse_if_claimed(run: RunFolder) -> None:
    try:
        holder = json.loads(_file(run).read())
        fresh = time.time() - holder["time"] < LAPSES_AFTER_S
        alive = fresh and (holder["machine"] != _machine() or _is_running(holder["pid"]))
    except (OSError, ValueError, KeyError, TypeError):
        return
    if alive:
        raise RaytrainError(
            f"{run} is being trained by process {holder['pid']} on {holder['machine'].split()[0]}. Wait for it, or "
            f"start another run with --fresh. If that process has died, its claim lapses in {LAPSES_AFTER_S:.0f} s."
        )


@contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    file, released, token = _file(run), threading.Event(), uuid.uuid4().hex

    def beat() -> bytes:
        return encode({"machine": _machine(), "pid": os.getpid(), "token": token, "time": time.time()})

    def keep_beating() -> None:
        while not released.wait(_BEAT_EVERY_S):
            with suppress(OSError):  # the record's next line will meet the same trouble, and report it
                file.write(beat())

    if not file.create(beat()):
        refuse_if_claimed(run)
        file.remove()
        if not file.create(beat()):
            raise RaytrainError(f"Another process has just begun to train {run}. Wait for it, or use --fresh.")
    heart = threading.Thread(target=keep_beating, name="claim", daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        file.remove()


def _file(run: RunFolder) -> Location:
    return run.location / "claim.json"


def _machine() -> str:
    """Where process ids mean the same: containers may share a host name, but not their ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
