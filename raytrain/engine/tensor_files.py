"""Named tensors in a folder, in PyTorch's distributed checkpoint format (DCP)."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from raytrain.core.errors import RaytrainError
from raytrain.core.piece import Piece
from raytrain.core.storage import Location


def write_tensors(folder: Location, pieces: dict[str, Piece]) -> None:
    """Every rank gives what it holds. A piece that several give is written once."""
    writer = dcp.FileSystemWriter("", sync_files=folder.local is not None)
    writer.fs = _Files(folder)
    with _explained(f"The checkpoint {folder} could not be written"):
        dcp.save({}, storage_writer=writer, planner=_Saving(pieces))


def read_tensors(folder: Location, into: dict[str, Piece]) -> None:
    """Fill the given pieces, however the tensors were cut when they were written. Each rank reads for itself."""
    with _explained(f"The checkpoint {folder} could not be read"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load({}, storage_reader=_reader(folder), planner=_Loading(into), no_dist=True)


def read_whole(folder: Location, name: str, stored: Any) -> Tensor:
    """One tensor, of those that `stored_tensors` has listed."""
    tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
    read_tensors(folder, {name: Piece.all_of(tensor)})
    return tensor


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


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offset), piece.tensor.shape)


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(
            [
                dcp.WriteItem(
                    MetadataIndex(name, piece.offset),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(
                        _chunk(piece), TensorProperties(piece.tensor.dtype), torch.Size(piece.whole)
                    ),
                )
                for name, piece in self._pieces.items()
                if piece.tensor.numel() or not piece.whole.numel()  # a small tensor leaves some ranks an empty shard
            ]
        )

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].tensor


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items = []
        for name, piece in self._pieces.items():
            stored = self.metadata.state_dict_metadata.get(name)
            if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != piece.whole:
                raise ValueError(f"it has no tensor `{name}` of shape {list(piece.whole)}")
            if piece.tensor.numel():
                items += create_read_items_for_chunk_list(name, stored, [_chunk(piece)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor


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
