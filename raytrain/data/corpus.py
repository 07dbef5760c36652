"""An entry of the token cache: a source's tokens in memory-mapped shards."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytrain.config.plan import PreparedPart
from raytrain.core.secrets import redacted
from raytrain.data.cache import Cache, condemn, local_file
from raytrain.data.shards import Sharded, ShardWriter
from raytrain.storage.digests import read_checked, write_checked
from raytrain.storage.location import Location

FORMAT = 7
SHARD_LENGTH = 1 << 28
_DESCRIPTION = "corpus.json"
_LONG_ROWS_NAMED, _NOTES_AT_ONCE = 20, 4096
_OF_NOTES = ("notes", "note_ends")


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
    cut_rows: list[str] = field(default_factory=list)
    dropped_rows: list[str] = field(default_factory=list)
    """The places of the first of each."""
    unlearned: int = 0
    """Conversations that are marked as not to be learned."""
    skipped: int = 0
    faults: list[str] = field(default_factory=list)
    """Those of the first rows that were skipped."""

    def add_lost(self, cut: list[str], dropped: list[str], unlearned: int) -> None:
        self.cut, self.cut_rows = self.cut + len(cut), (self.cut_rows + cut)[:_LONG_ROWS_NAMED]
        self.dropped, self.dropped_rows = self.dropped + len(dropped), (self.dropped_rows + dropped)[:_LONG_ROWS_NAMED]
        self.unlearned += unlearned


class Corpus:
    def __init__(self, entry: str) -> None:
        if (described := read_checked(Location(str(local_file(entry, _DESCRIPTION))))) is None:
            raise condemn(entry, _DESCRIPTION)
        self.counts = Counts(**described["counts"])
        self.fingerprint: str = described["fingerprint"]
        """Taken from the tokens, so that saving a file in another way does not make it other data."""
        self.tokens, self.trained, self._ends = (
            Sharded(entry, name, described) for name in ("tokens", "trained", "ends")
        )
        self._notes, self._note_ends = (Sharded(entry, name, described) for name in _OF_NOTES)

    def document(self, number: int) -> NDArray[Any]:
        return self.tokens.read(int(self.ends[number - 1]) if number else 0, int(self.ends[number]))

    def note(self, number: int) -> dict[str, Any]:
        """What is known of a document besides its tokens, such as its label."""
        start, stop = [0, *self._note_ends.read(max(number - 1, 0), number + 1).tolist()][-2:]
        return json.loads(self._notes.read(start, stop).tobytes())

    def notes(self) -> Iterator[dict[str, Any]]:
        for first in range(0, len(self._note_ends), _NOTES_AT_ONCE):
            ends = self._note_ends.read(max(first - 1, 0), first + _NOTES_AT_ONCE)
            yield from map(
                json.loads, self._notes.read(int(ends[0]) if first else 0, int(ends[-1])).tobytes().splitlines()
            )

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """Where each document ends."""
        return self._ends.read()

    def ends_around(self, place: int) -> list[int]:
        """The ends of documents next to a place on either side, without reading all the others."""
        after = bisect_left(range(len(self._ends)), place, key=lambda index: self._ends.read(index, index + 1)[0])
        return self._ends.read(max(after - 1, 0), after + 1).tolist()

    def lengths(self) -> NDArray[np.int64]:
        """Each document's, in tokens."""
        return np.diff(self.ends, prepend=0)


def corpora_of(parts: Iterable[PreparedPart]) -> list[Corpus]:
    """Those for training and for validation alike."""
    return [Corpus(folder) for part in parts for folder in (part.train, part.val) if folder]


class CorpusWriter:
    def __init__(self, folder: Path, token_type: DTypeLike) -> None:
        self._folder, self.counts = folder, Counts()
        kinds: dict[str, DTypeLike] = {"tokens": token_type, "trained": np.bool_, "ends": np.int64}
        kinds |= {"notes": np.uint8, "note_ends": np.int64}
        self._arrays = {name: ShardWriter(folder, name, kind, SHARD_LENGTH) for name, kind in kinds.items()}

    def add(self, tokens: NDArray[Any], ends: list[int], trained: NDArray[Any] | None = None) -> None:
        self._arrays["ends"].add(np.array(ends, np.int64) + self.counts.tokens)
        self._arrays["tokens"].add(tokens)
        if trained is not None:
            self._arrays["trained"].add(trained)
        self.counts.documents += len(ends)
        self.counts.tokens += len(tokens)
        self.counts.trained_tokens += len(tokens) if trained is None else int(trained.sum())

    def add_notes(self, notes: Iterable[dict[str, Any]]) -> None:
        lines = [f"{json.dumps(note)}\n".encode() for note in notes]
        self._arrays["note_ends"].add(np.cumsum([len(line) for line in lines]) + self._arrays["notes"].length)
        self._arrays["notes"].add(np.frombuffer(b"".join(lines), np.uint8))

    def close(self) -> None:
        for array in self._arrays.values():
            array.close()
        described = {
            "format": FORMAT,
            "shard_length": SHARD_LENGTH,
            "arrays": {name: [array.dtype.str, array.length] for name, array in self._arrays.items()},
            "counts": redacted(asdict(self.counts)),  # they name files
            "fingerprint": hashlib.sha256(
                b"".join(
                    array.digest.digest()
                    for name, array in self._arrays.items()
                    if array.length or name not in _OF_NOTES
                )
            ).hexdigest(),
        }
        write_checked(Location(str(self._folder)) / _DESCRIPTION, described)


def cached_corpus(cache: Cache, digest: str, token_type: DTypeLike, fill: Callable[[CorpusWriter], None]) -> str:
    def write(draft: Path) -> None:
        fill(writer := CorpusWriter(draft, token_type))
        writer.close()

    return cache.entry("tokens", digest, write)
