"""A file's bytes and text, whatever it is compressed with."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from raytrain.core.errors import InputError
from raytrain.core.text import decode
from raytrain.storage.location import Location
from raytrain.storage.retrying import StoreUnavailableError

LONGEST_ROW = 64 << 20
"""In characters."""
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def _through_arrow(codec: str) -> Callable[[Any], Any]:
    def opened(raw: Any) -> Any:
        import pyarrow

        return pyarrow.CompressedInputStream(raw, codec)

    return opened


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _through_arrow("zstd"),
    ".lz4": _through_arrow("lz4"),
}


@dataclass(frozen=True)
class Stream:
    file: Location
    encoding: str = "auto"
    on_read: Callable[[int], None] = lambda _bytes: None
    """Told of each read, in the file's own bytes."""
    span: range | None = None
    """The bytes that it is confined to."""
    content: bytes | None = None
    """Those bytes, if they are text."""
    is_cut_off: bool = False

    def __str__(self) -> str:
        return str(self.file)

    @property
    def ending(self) -> str:
        """The one before any compression's."""
        name = self._name
        return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix

    @property
    def compression(self) -> str:
        return self._name.suffix if self._name.suffix in _DECOMPRESSORS else ""

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        try:
            with self.file.open_reader() if self.content is None else io.BytesIO(self.content) as raw:
                counted: Any = io.BufferedReader(_Counted(raw, self.on_read), 1 << 16)
                if counted.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                    raise InputError(f"{self} only points to a file in Git LFS. Fetch that with `git lfs pull`.")
                yield _DECOMPRESSORS[self.compression](counted) if self.compression else counted
        except StoreUnavailableError:
            raise
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise InputError(
                f"{self} cannot be read: {getattr(error, 'strerror', None) or error}. Is it whole?"
            ) from None

    def chunks(self) -> Iterator[str]:
        with self.opened() as file:
            hint = "Save the file as UTF-8, or name its encoding in data.encoding."
            yield from decode(file, str(self), None if self.encoding == "auto" else self.encoding, hint)

    def lines(self) -> Iterator[str]:
        """Each with its line end. Only "\\n" is one: JSON may hold Unicode's others as they are."""
        rest, count = "", 0
        for chunk in self.chunks():
            *whole, rest = (rest + chunk).split("\n")
            count += len(whole)
            yield from (line + "\n" for line in whole)
            if len(rest) > LONGEST_ROW:
                raise InputError(f"{self}:{count + 1}: this line is longer than 64 MB. Put one row on each line.")
        if rest:
            yield rest

    @property
    def _name(self) -> PurePosixPath:
        uri = self.file.uri
        return PurePosixPath((uri if self.file.local else uri.partition("?")[0]).lower())


class _Counted(io.RawIOBase):
    def __init__(self, raw: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._raw, self._on_read = raw, on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._raw.seek(offset, whence)

    def tell(self) -> int:
        return self._raw.tell()

    def readinto(self, buffer: Any) -> int:
        block = self._raw.read(len(buffer))
        buffer[: len(block)] = block
        self._on_read(len(block))
        return len(block)
