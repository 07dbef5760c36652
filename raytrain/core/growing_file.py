"""A file that grows on the local disk, and is uploaded whole if it belongs somewhere else."""

import os
import tempfile
import threading
import time
from typing import IO

from raytrain.core.storage import Location

_UPLOAD_EVERY_S = 30.0


class GrowingFile:
    def __init__(self, location: Location, keep_bytes: int | None = None) -> None:
        """Go on after what the file holds, or after so much of it."""
        self._lock = threading.RLock()
        self._upload_to = None if location.local else location
        self._uploaded_at = time.monotonic()
        self._file: IO[bytes]
        if location.local:
            location.local.parent.mkdir(parents=True, exist_ok=True)
            self._file = location.local.open("ab")
        else:
            self._file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
            self._file.write(location.read() if location.exists() else b"")
        if keep_bytes is not None:
            self._file.truncate(keep_bytes)
            self.sync()

    def fileno(self) -> int:
        return self._file.fileno()

    def add_line(self, line: str) -> None:
        self.write(line.encode(errors="backslashreplace") + b"\n")

    def write(self, content: bytes) -> None:
        with self._lock:
            self._file.write(content)
            self._file.flush()
            if self._upload_to and time.monotonic() - self._uploaded_at > _UPLOAD_EVERY_S:
                self.sync()

    def sync(self) -> None:
        """Return once all that was written would outlive this machine."""
        with self._lock:
            if self._upload_to:
                self._file.seek(0)
                self._upload_to.write(self._file.read())
                self._uploaded_at = time.monotonic()
            else:
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.sync()
