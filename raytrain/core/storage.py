"""The one way to run files: operations that an object store can serve, so no rename and no append."""

import functools
import io
import os
import shutil
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from raytrain.core.errors import InputError
from raytrain.core.retrying import RetryingReader, SpoolingWriter, retrying
from raytrain.core.secrets import mask_credentials

DEFAULT_STORAGE = "runs"
_BLOCK_BYTES, _LAG_S = 4 << 20, 5
_FLAT = ("s3", "gcs")
"""File systems of pyarrow's that have no real folders."""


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
        base, mark, query = self.root.partition("?") if "://" in self.root else (self.root, "", "")
        return "/".join([base.rstrip("/"), *self.parts]) + mark + query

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
        if self.local:
            return self.local.open("rb")
        files, path = self.arrow()
        file = retrying(lambda: files.open_input_file(path), self.root)
        return io.BufferedReader(RetryingReader(file, self.root), _BLOCK_BYTES)

    def open_writer(self) -> IO[bytes]:
        """Stream a large file. Readers may see it half written, so something else must say when it is whole."""
        if self.local:
            self.local.parent.mkdir(parents=True, exist_ok=True)
            return self.local.open("wb")
        return SpoolingWriter(tempfile.TemporaryFile(buffering=0), self.upload)

    def upload(self, source: IO[bytes]) -> None:
        """All of an open file, to a store."""
        files, path = self.arrow()

        def attempt() -> None:
            if files.type_name not in _FLAT:
                files.create_dir(path.rpartition("/")[0])
            source.seek(0)
            with files.open_output_stream(path, compression=None) as target:
                shutil.copyfileobj(source, target, _BLOCK_BYTES)

        retrying(attempt, self.root)

    def read(self) -> bytes:
        with self.open_reader() as file:
            return file.read()

    def write(self, content: bytes) -> None:
        """Replace the file at once: readers see the old content or the new."""
        if self.local:
            self._local_draft(content).replace(self.local)
            _sync_folder(self.local.parent)
        else:
            self.upload(io.BytesIO(content))

    def create(self, content: bytes) -> bool:
        """Write the file unless it exists, and say whether this call was the one that did."""
        if self.local:
            draft = self._local_draft(content)
            try:
                self.local.hardlink_to(draft)
                return True
            except FileExistsError:
                return False
            except OSError:
                pass  # a mounted bucket, say, which has no links
            finally:
                draft.unlink()
        if self.exists():
            return False
        self.write(content)
        return self.read() == content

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

    @property
    def mend(self) -> str:
        """For when it cannot be written to."""
        if self.local:
            return "Choose another place."
        return (
            "Check the URI and that its bucket exists. A cluster needs credentials of its own, or yours by remote.env."
        )

    def arrow(self) -> tuple[Any, str]:
        """The pyarrow filesystem, and the path within it."""
        files, base = _filesystem(self.root)
        return files, "/".join([base.rstrip("/"), *self.parts])

    def _delete(self) -> None:
        files, path = self.arrow()
        if (info := files.get_file_info(path)).type.name != "NotFound":
            (files.delete_file if info.is_file else files.delete_dir)(path)

    def _local_draft(self, content: bytes) -> Path:
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex}"
        try:
            with draft.open_writer() as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            draft.remove()
            raise OSError(error.errno, error.strerror, str(self)) from None
        return Path(draft.root, *draft.parts)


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
