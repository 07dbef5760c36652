"""An entry of the token cache: a source's tokens in memory-mapped shards, or a list of the entries that hold them."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytrain.config.plan import PreparedPart
from raytrain.core.secrets import redacted
from raytrain.data.cache import Cache, beside, condemn, local_file, name_of
from raytrain.data.shards import Concatenation, Sharded, ShardWriter
from raytrain.data.text.encoding import Encoded
from raytrain.storage.digests import digest_of, read_checked, write_checked
from raytrain.storage.location import Location

FORMAT = 7
SHARD_LENGTH = 1 << 28
_DESCRIPTION = "corpus.json"
_ROWS_NAMED, _NOTES_AT_ONCE, _HASHED_AT_ONCE = 20, 4096, 1 << 22
_OF_NOTES = ("notes", "note_ends")
_ARRAYS = ("tokens", "trained", "ends", *_OF_NOTES)
_PLACES_IN = {"ends": "tokens", "note_ends": "notes"}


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

    def add(self, other: "Counts") -> None:
        for name, value in vars(other).items():
            if name in ("cut_rows", "dropped_rows", "faults"):
                setattr(self, name, [*getattr(self, name), *value][:_ROWS_NAMED])
            elif not name.startswith("largest_id"):
                setattr(self, name, getattr(self, name) + value)


class Corpus:
    def __init__(self, entry: str) -> None:
        described = _description_of(entry)
        self.counts = Counts(**described["counts"])
        self.fingerprint: str = described["fingerprint"]
        """Taken from the tokens, so that saving a file in another way does not make it other data."""
        pieces = [(beside(entry, name), own) for name, own in described.get("pieces", ())] or [(entry, described)]
        self.entries = {entry, *(piece for piece, _ in pieces)}
        self.tokens, self.trained, self._ends, self._notes, self._note_ends = _arrays_of(pieces).values()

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

    def add_encoded(self, encoded: Encoded) -> None:
        lost = {"cut": len(encoded.cut), "dropped": len(encoded.dropped), "unlearned": encoded.unlearned}
        places = {"cut_rows": encoded.cut, "dropped_rows": encoded.dropped, "faults": encoded.faults}
        self.counts.add(Counts(**lost, **places, skipped=encoded.skipped))  # type: ignore[arg-type]
        self.add_notes(encoded.notes)
        if encoded.tokens:
            trained = np.concatenate(encoded.trained) if encoded.trained else None
            self.add(np.concatenate(encoded.tokens), encoded.ends, trained)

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
            "fingerprint": _fingerprint({name: (array.length, array.digest) for name, array in self._arrays.items()}),
        }
        write_checked(Location(str(self._folder)) / _DESCRIPTION, described)


def cached_corpus(cache: Cache, digest: str, token_type: DTypeLike, fill: Callable[[CorpusWriter], None]) -> str:
    def write(draft: Path) -> None:
        fill(writer := CorpusWriter(draft, token_type))
        writer.close()

    return cache.entry("tokens", digest, write)


def joined_corpus(cache: Cache, entries: Sequence[str]) -> str:
    """One that reads as if their files had been tokenized together."""

    def write(draft: Path) -> None:
        pieces, counts, digests = [(entry, _description_of(entry)) for entry in entries], Counts(), {}
        for _, described in pieces:
            counts.add(Counts(**described.pop("counts")))
        for name, array in _arrays_of(pieces).items():
            digests[name] = len(array), hashlib.sha256()
            for start in range(0, len(array), _HASHED_AT_ONCE):
                digests[name][1].update(array.read(start, start + _HASHED_AT_ONCE).data)
        listed = [(name_of(entry), described) for entry, described in pieces]
        index = {"format": FORMAT, "pieces": listed, "counts": asdict(counts), "fingerprint": _fingerprint(digests)}
        write_checked(Location(str(draft)) / _DESCRIPTION, index)

    return cache.entry("tokens", digest_of(list(map(name_of, entries))), write) if entries[1:] else entries[0]


def _description_of(entry: str) -> dict[str, Any]:
    if (described := read_checked(Location(str(local_file(entry, _DESCRIPTION))))) is None:
        raise condemn(entry, _DESCRIPTION)
    return described


def _arrays_of(pieces: Sequence[tuple[str, dict[str, Any]]]) -> dict[str, Concatenation]:
    parts = {name: [Sharded(entry, name, described) for entry, described in pieces] for name in _ARRAYS}
    return {name: Concatenation(own, parts.get(_PLACES_IN.get(name, ""))) for name, own in parts.items()}


def _fingerprint(arrays: dict[str, tuple[int, Any]]) -> str:
    """From each array's length and SHA-256."""
    digests = (digest.digest() for name, (length, digest) in arrays.items() if length or name not in _OF_NOTES)
    return hashlib.sha256(b"".join(digests)).hexdigest()
