"""Outlasting a store's passing errors."""

import io
import re
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

T = TypeVar("T")

_PATIENCE_S, _AT_FIRST_CONTACT_S = 120.0, 10.0
_LONGEST_PAUSE_S = 8.0
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_SAYS_LASTING = re.compile(
    r"ACCESS_DENIED|NO_SUCH_|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND|"
    r"HTTP status 40[0134]|does not exist|not a (regular file|directory)|No space left",
    re.I,
)


_has_answered: set[str] = set()


def retrying(action: Callable[[], T], uri: str) -> T:
    """For an action that may be repeated. A store that has never answered is more likely misnamed than busy.

    pyarrow has one class for all of a store's errors, so their words decide.
    """
    store = "/".join(uri.partition("?")[0].split("/")[:3])
    deadline, pause = time.monotonic() + (_PATIENCE_S if store in _has_answered else _AT_FIRST_CONTACT_S), 0.25
    while True:
        try:
            result = action()
            _has_answered.add(store)
            return result
        except OSError as error:
            if isinstance(error, _LASTING) or _SAYS_LASTING.search(str(error)) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)


class RetryingReader(io.RawIOBase):
    """Reads by position, so that a failed read can be asked for again."""

    def __init__(self, file: Any, uri: str) -> None:
        self._file, self._uri, self._size, self._position = file, uri, file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._read(self._size)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _read(self, most: int) -> bytes:
        size = min(most, self._size - self._position)
        content = retrying(lambda: self._file.read_at(size, self._position), self._uri) if size > 0 else b""
        self._position += len(content)
        return content


class SpoolingWriter(io.BufferedRandom):
    """Gathers a file on the local disk and uploads it as it closes. A stream could not be sent a second time."""

    def __init__(self, spool: Any, upload: Callable[[IO[bytes]], None]) -> None:
        super().__init__(spool)
        self._upload: Callable[[IO[bytes]], None] | None = upload

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._upload = None if kind else self._upload
        self.close()

    def __del__(self) -> None:
        self.__exit__(BaseException)

    def close(self) -> None:
        upload, self._upload = self._upload, None
        try:
            if upload:
                upload(self)
        finally:
            super().close()
