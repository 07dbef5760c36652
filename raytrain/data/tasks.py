"""Reading and tokenizing as tasks, each of which any process that sees its files may carry out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from raytrain.config.schema.data import DataOrigin
from raytrain.core.errors import InputError
from raytrain.data.reading.documents import Reader
from raytrain.data.text.encoding import Encode, Encoded, in_chunks
from raytrain.storage.digests import sha256_of
from raytrain.storage.location import Location

Rows = Callable[[Reader], Iterator[Any]]


@dataclass(frozen=True)
class Task:
    files: Sequence[Location]
    span: range | None = None
    """The part of its only file."""


Map = Callable[[Callable[[Any], Iterable[Any]], Sequence[Any]], Iterator[Iterable[Any]]]
"""Like `map`, lazy and in order, of a function that yields results over tasks that have `files`."""


@dataclass(frozen=True)
class Tokenize:
    origin: DataOrigin
    skips_bad_rows: bool
    rows: Rows
    encode: Encode

    def __call__(self, task: Task, first_chunk: int = 0) -> Iterator[Encoded]:
        """A result for each chunk, and a last one that has no tokens."""
        reads: list[int] = []
        reader = Reader(task.files, self.origin, self.skips_bad_rows, reads.append, task.span)

        def with_counts(encoded: Encoded) -> Encoded:
            for where, fault in encoded.bad_rows:
                reader.pass_over(where, fault)
            encoded = replace(encoded, skipped=reader.skipped, faults=reader.faults, bytes_read=sum(reads))
            reader.skipped, reader.faults, reads[:] = 0, [], []
            return encoded

        try:
            yield from map(with_counts, map(self.encode, islice(in_chunks(self.rows(reader)), first_chunk, None)))
            yield with_counts(Encoded(lines=reader.lines))
        except InputError as error:
            yield Encoded(refusal=str(error))


def digests_in(task: Task) -> Iterator[dict[Location, str]]:
    """Without those that cannot be read. The caller tries them again, and explains."""
    found = {}
    for file in task.files:
        with suppress(OSError):
            found[file] = sha256_of(file)
    yield found
