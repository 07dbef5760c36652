"""Named tensors in a folder, in PyTorch's distributed checkpoint format (DCP)."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem

from raytrain.core.errors import RaytrainError
from raytrain.core.storage import Location


def write_tensors(folder: Location, tensors: dict[str, Tensor]) -> None:
    """Every rank gives what it holds. A name that several give is written once."""
    writer = dcp.FileSystemWriter("", sync_files=folder.local is not None)
    writer.fs = _Files(folder)
    with _explained(f"The checkpoint {folder} could not be written"):
        dcp.save(tensors, storage_writer=writer)


def read_tensors(folder: Location, into: dict[str, Tensor]) -> None:
    """Fill the given tensors. Each rank reads for itself."""
    with _explained(f"The checkpoint {folder} could not be read"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(into, storage_reader=_reader(folder), no_dist=True)


def stored_tensors(folder: Location) -> dict[str, Any]:
    """The size and properties of each stored tensor."""
    with _explained(f"The checkpoint {folder} could not be read"):
        return _reader(folder).read_metadata().state_dict_metadata


def _reader(folder: Location) -> dcp.FileSystemReader:
    reader = dcp.FileSystemReader("")
    reader.fs = _Files(folder)
    return reader


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise RaytrainError(f"{what}: {cause}") from None
    except (OSError, EOFError, ValueError) as error:
        raise RaytrainError(f"{what}: {error}") from None


class _Files(FileSystem):
    """Lets DCP reach a folder through raytrain's storage interface."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def _file(self, path: str | os.PathLike[str]) -> Location:
        return self._folder / os.fspath(path)

    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        return self._file(path).open_writer() if "w" in mode else self._file(path).open_reader()

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        self._file(new_path).write(self._file(path).read())  # only ever the small metadata file
        self._file(path).remove()

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """Writing a file makes its folder."""

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return self._file(path).exists()

    def rm_file(self, path: str | os.PathLike[str]) -> None:
        self._file(path).remove()
