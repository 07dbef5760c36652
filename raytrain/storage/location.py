"""One interface over local folders and object stores, so with no rename and no append."""

import errno
import functools
import io
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from raytrain.core.errors import InputError
from raytrain.core.secrets import mask_credentials
from raytrain.storage.object_store import BLOCK_BYTES, ObjectStore, draft_name
from raytrain.storage.retrying import RetryingReader, SpoolingWriter, retrying

DEFAULT_STORAGE = "runs"
QUESTION_MARK = "%3F"
"""How a URI spells one in a name, where it would begin the query."""
_LAG_S = 5


@dataclass(frozen=True)
class Location:
    """A file or folder under `root`, which is a local folder or a URI that pyarrow or fsspec reaches."""

    root: str
    parts: tuple[str, ...] = ()

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.root, (*self.parts, name))

    def __str__(self) -> str:
        return mask_credentials(self.uri)

    @property
    def uri(self) -> str:
        """The path or URI, credentials and all."""
        if "://" not in self.root:
            return "/".join([self.root.rstrip("/"), *self.parts])
        base, mark, query = self.root.partition("?")
        return "/".join([base.rstrip("/"), *self.parts]).replace("?", QUESTION_MARK) + mark + query

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> Self:
        return type(self)(self.root, self.parts[:-1])

    @property
    def local(self) -> Path | None:
        """The path on this machine's disks, if that is where it is."""
        return None if "://" in self.root else Path(self.root, *self.parts)

    def exists(self) -> bool:
        if self.local:
            return self.local.exists()
        return self.remote_info().type.name != "NotFound"

    def appears(self) -> bool:
        """Whether it exists, allowing for a shared disk that is slow to show what another machine has written."""
        deadline = time.monotonic() + _LAG_S
        while not self.exists():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        return True

    def remote_info(self) -> Any:
        """pyarrow's `FileInfo`."""
        files, path = self.arrow()
        return retrying(lambda: files.get_file_info(path), self.root)

    def modified(self) -> float:
        """When the file was last written, in seconds since 1970. Zero in a store that keeps no times."""
        return self.local.stat().st_mtime if self.local else (self._file_info().mtime_ns or 0) / 1e9

    def size(self) -> int:
        return self.local.stat().st_size if self.local else self._file_info().size

    def children(self) -> list[Self]:
        if self.local:
            names = [child.name for child in self.local.iterdir()] if self.local.is_dir() else []
        else:
            from pyarrow.fs import FileSelector

            files, path = self.arrow()
            listing = retrying(lambda: files.get_file_info(FileSelector(path, allow_not_found=True)), self.root)
            names = [info.base_name for info in listing]
        return [self / name for name in sorted(names)]

    def open_reader(self) -> IO[bytes]:
        """Stream a large file. If a store's is replaced meanwhile, reading raises `FileChangedError`."""
        if self.local:
            return self.local.open("rb")
        return io.BufferedReader(self._unbuffered_reader(), BLOCK_BYTES)

    def open_writer(self) -> IO[bytes]:
        """Stream a large file. Readers may see it half written, so something else must say when it is whole."""
        if self.local:
            self.local.parent.mkdir(parents=True, exist_ok=True)
            return self.local.open("wb")
        return SpoolingWriter(tempfile.TemporaryFile(buffering=0), self.upload)

    def upload(self, source: IO[bytes]) -> None:
        """Replace a store's file with all of an open one. If that is cut short, the old content stays."""
        store, path = self._in_store()
        retrying(lambda: store.upload(source, path), self.root)

    def read(self) -> bytes:
        """One version of the file, even while it is being replaced."""
        if self.local:
            return self.local.read_bytes()
        store, path = self._in_store()
        return retrying(lambda: store.read(path), self.root)

    def read_spans(self, spans: Sequence[range]) -> list[bytes]:
        """Just these bytes, or fewer where the file ends."""
        parts = []
        with self.local.open("rb") if self.local else self._unbuffered_reader() as reader:
            for span in spans:
                reader.seek(span.start)
                parts.append(reader.read(len(span)))
        return parts

    def write(self, content: bytes) -> None:
        """Replace the file at once: readers see the old content or the new."""
        if self.local:
            self._local_draft(content).replace(self.local)
            _sync_folder(self.local.parent)
        else:
            self.upload(io.BytesIO(content))

    def remove(self) -> None:
        if self.local and self.local.is_dir():
            shutil.rmtree(self.local)
        elif self.local:
            self.local.unlink(missing_ok=True)
        else:
            retrying(self._delete, self.root)

    def check_writable(self) -> None:
        """Raise `OSError` if files cannot be written here. This leaves nothing behind."""
        if self.local:
            nearest = next(folder for folder in (self.local, *self.local.absolute().parents) if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        else:
            probe = self / f".probe-{uuid.uuid4().hex}"
            probe.write(b"")
            probe.remove()

    def has_room(self, size: int) -> bool:
        """Whether the folder takes so many bytes more. Only trying shows a quota."""
        try:
            if self.local:
                with tempfile.TemporaryFile(dir=self.local) as probe:
                    probe.write(os.urandom(size))
        except OSError as error:
            return not is_disk_full(error)
        return True

    @property
    def hint(self) -> str:
        """For when it cannot be written to."""
        if self.local:
            return "Choose another place."
        return (
            "Check the URI and that its bucket exists. A cluster needs credentials of its own, or yours by remote.env."
        )

    def arrow(self) -> tuple[Any, str]:
        """The pyarrow filesystem, and the path within it."""
        store, path = self._in_store()
        return store.files, path

    def _unbuffered_reader(self) -> RetryingReader:
        store, path = self._in_store()
        return RetryingReader(*retrying(lambda: store.open(path), self.root), self.root)

    def _in_store(self) -> tuple[ObjectStore, str]:
        store, base = _store(self.root)
        return store, "/".join([base.rstrip("/"), *self.parts])

    def _file_info(self) -> Any:
        if not (info := self.remote_info()).is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return info

    def _delete(self) -> None:
        files, path = self.arrow()
        if (info := files.get_file_info(path)).type.name != "NotFound":
            with suppress(FileNotFoundError):  # another process was quicker
                (files.delete_file if info.is_file else files.delete_dir)(path)

    def _local_draft(self, content: bytes) -> Path:
        draft = self.parent / draft_name()
        try:
            with draft.open_writer() as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            draft.remove()
            raise OSError(error.errno, error.strerror, str(self)) from None
        except BaseException:
            draft.remove()
            raise
        return Path(draft.root, *draft.parts)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def cache_folder(storage: Location) -> Path:
    """For what can be made again. It must be on a disk, to be mapped into memory."""
    return (storage.local / ".cache").absolute() if storage.local else user_cache_folder()


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raytrain").absolute()


def _sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut, where its file system offers that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@functools.cache
def _store(uri: str) -> tuple[ObjectStore, str]:
    files, path = _filesystem(uri)
    if not uri.startswith("s3://"):
        return ObjectStore(files), path
    from raytrain.storage.s3 import S3Store

    return S3Store(files, uri), path


def _filesystem(uri: str) -> tuple[Any, str]:
    import fsspec
    import pyarrow.fs

    if "://" not in uri:
        return pyarrow.fs.LocalFileSystem(), str(Path(uri).absolute())
    try:
        if uri.partition("://")[0] in ("s3", "gs", "gcs", "hdfs", "abfs", "abfss", "file"):
            return pyarrow.fs.FileSystem.from_uri(uri)
        files, path = fsspec.url_to_fs(uri)
    except (ValueError, ImportError, OSError) as error:
        raise InputError(mask_credentials(f"storage: cannot open {uri}: {error}")) from None
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(files)), path
