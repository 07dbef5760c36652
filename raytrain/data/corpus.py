"""An entry of the token cache: a source's tokens in memory-mapped shards."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from raytrain.config.plan import PreparedPart

FORMAT = 2
SHARD_LENGTH = 1 << 28
_DESCRIPTION = "corpus.json"


@dataclass
class Counts:
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    largest_id: int = 0
    largest_id_in: str = ""
    cut: int = 0
    dropped: int = 0
    """Conversations that have no answer within the length."""
    skipped: int = 0
    first_skipped: str | None = None


class Sharded:
    """A long array in several files."""

    def __init__(self, folder: Path, name: str, described: dict[str, Any]) -> None:
        (dtype, length), shard_length = described["arrays"][name], described["shard_length"]
        self._length, self._shard_length = length, shard_length
        self._shards = [
            np.asarray(
                np.memmap(folder / f"{name}-{number:05}.bin", dtype, "r", shape=min(shard_length, length - start))
            )
            for number, start in enumerate(range(0, length, shard_length))
        ]

    def __len__(self) -> int:
        return self._length

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        size, stop = self._shard_length, self._length if stop is None else min(stop, self._length)
        numbers = range(start // size, (stop - 1) // size + 1)
        parts = [self._shards[number][max(start - number * size, 0) : stop - number * size] for number in numbers]
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0, np.int64)])


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder, described = folder, json.loads((folder / _DESCRIPTION).read_text())
        self.counts = Counts(**described["counts"])
        self.fingerprint: str = described["fingerprint"]
        """Taken from the tokens, so that saving a file in another way does not make it other data."""
        self.tokens, self.trained, self._ends = (
            Sharded(folder, name, described) for name in ("tokens", "trained", "ends")
        )

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """Where each document ends."""
        return self._ends.read()

    def lengths(self) -> NDArray[np.int64]:
        """Each document's, in tokens."""
        return np.diff(self.ends, prepend=0)


def corpora_of(parts: Iterable[PreparedPart]) -> list[Corpus]:
    """Those for training and for validation alike."""
    return [Corpus(Path(folder)) for part in parts for folder in (part.train, part.val) if folder]


class _ShardWriter:
    def __init__(self, folder: Path, name: str, dtype: DTypeLike) -> None:
        self._folder, self._name, self.dtype = folder, name, np.dtype(dtype).newbyteorder("<")
        self.length, self.digest = 0, hashlib.sha256()

    def add(self, values: Any) -> None:
        rest = np.ascontiguousarray(values, self.dtype)
        self.digest.update(rest.data)
        while len(rest):
            number, filled = divmod(self.length, SHARD_LENGTH)
            part, rest = np.split(rest, [SHARD_LENGTH - filled])
            with (self._folder / f"{self._name}-{number:05}.bin").open("ab") as file:
                file.write(part.data)
            self.length += len(part)


class CorpusWriter:
    def __init__(self, folder: Path, token_type: DTypeLike) -> None:
        self._folder, self.counts = folder, Counts()
        kinds: dict[str, DTypeLike] = {"tokens": token_type, "trained": np.bool_, "ends": np.int64}
        self._arrays = {name: _ShardWriter(folder, name, kind) for name, kind in kinds.items()}

    def add(self, tokens: NDArray[Any], ends: list[int], trained: NDArray[Any] | None = None) -> None:
        self._arrays["ends"].add(np.array(ends, np.int64) + self.counts.tokens)
        self._arrays["tokens"].add(tokens)
        if trained is not None:
            self._arrays["trained"].add(trained)
        self.counts.documents += len(ends)
        self.counts.tokens += len(tokens)
        self.counts.trained_tokens += len(tokens) if trained is None else int(trained.sum())

    def close(self) -> None:
        described = {
            "format": FORMAT,
            "shard_length": SHARD_LENGTH,
            "arrays": {name: [array.dtype.str, array.length] for name, array in self._arrays.items()},
            "counts": asdict(self.counts),
            "fingerprint": hashlib.sha256(
                b"".join(array.digest.digest() for array in self._arrays.values())
            ).hexdigest(),
        }
        (self._folder / _DESCRIPTION).write_text(json.dumps(described))


def cached_corpus(folder: Path, token_type: DTypeLike, fill: Callable[[CorpusWriter], None]) -> Corpus:
    with _sole_builder(folder):
        with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged entry is built again
            return Corpus(folder)
        with drafting(folder) as draft:
            fill(writer := CorpusWriter(draft, token_type))
            writer.close()
    return Corpus(folder)


def cached_folder(folder: Path, fill: Callable[[Path], None]) -> Path:
    with _sole_builder(folder):
        if not folder.is_dir():
            with drafting(folder) as draft:
                fill(draft)
    return folder


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all. The caller is its sole builder, so other drafts are a killed one's."""
    for abandoned in folder.parent.glob(f".{folder.name}.draft-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.draft-") as scratch:
        (draft := Path(scratch, "new")).mkdir()
        yield draft
        if folder.exists():
            folder.rename(Path(scratch, "damaged"))
        draft.rename(folder)


def _sole_builder(folder: Path) -> FileLock:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f".{folder.name}.lock"))
