"""An entry of the token cache: a source's tokens in memory-mapped shards."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytrain.config.plan import PreparedPart
from raytrain.data.cache import Cache, local_file

FORMAT = 3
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
    faults: list[str] = field(default_factory=list)
    """Those of the first rows that were skipped."""


class Sharded:
    """A long array in several files, each of which is opened when it is first read."""

    def __init__(self, entry: str, name: str, described: dict[str, Any]) -> None:
        self._entry, self._name, self._shard_length = entry, name, described["shard_length"]
        self._dtype, self._length = described["arrays"][name]
        self._shards: dict[int, NDArray[Any]] = {}

    def __len__(self) -> int:
        return self._length

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        size, stop = self._shard_length, self._length if stop is None else min(stop, self._length)
        numbers = range(start // size, (stop - 1) // size + 1)
        parts = [self._shard(number)[max(start - number * size, 0) : stop - number * size] for number in numbers]
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0, np.int64)])

    def open_all(self) -> None:
        for start in range(0, self._length, self._shard_length):
            self._shard(start // self._shard_length)

    def _shard(self, number: int) -> NDArray[Any]:
        if number not in self._shards:
            file = local_file(self._entry, f"{self._name}-{number:05}.bin")
            length = min(self._shard_length, self._length - number * self._shard_length)
            self._shards[number] = np.asarray(np.memmap(file, self._dtype, "r", shape=length))
        return self._shards[number]


class Corpus:
    def __init__(self, entry: str) -> None:
        described = json.loads(local_file(entry, _DESCRIPTION).read_text())
        self.counts = Counts(**described["counts"])
        self.fingerprint: str = described["fingerprint"]
        """Taken from the tokens, so that saving a file in another way does not make it other data."""
        self.tokens, self.trained, self._ends = (
            Sharded(entry, name, described) for name in ("tokens", "trained", "ends")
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
    return [Corpus(folder) for part in parts for folder in (part.train, part.val) if folder]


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


def cached_corpus(cache: Cache, digest: str, token_type: DTypeLike, fill: Callable[[CorpusWriter], None]) -> str:
    def write(draft: Path) -> None:
        fill(writer := CorpusWriter(draft, token_type))
        writer.close()

    return cache.entry("tokens", digest, write, _is_sound)


def _is_sound(folder: Path) -> bool:
    try:
        corpus = Corpus(str(folder))
        for array in (corpus.tokens, corpus.trained, corpus._ends):
            array.open_all()
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return True
