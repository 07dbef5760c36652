"""A source's documents or conversations, in order, with a count of the rows that were passed over."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from raytrain.config.schema.data import DataOrigin
from raytrain.core.errors import InputError
from raytrain.core.text import BinaryFile
from raytrain.data.reading.conversations import Conversation, conversation_of
from raytrain.data.reading.fields import document_of
from raytrain.data.reading.rows import BadRow, format_of, read_rows
from raytrain.data.reading.spans import part_of
from raytrain.data.reading.streams import Stream
from raytrain.storage.location import Location

T = TypeVar("T")
_PASSAGE, _FAULTS_KEPT = 1 << 14, 20
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_AFTER_A_LINE = re.compile(r"(?<=\S\n)(?=\S)")


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    begins: bool
    ends: bool


@dataclass
class Reader:
    files: Sequence[Location]
    origin: DataOrigin
    skips_bad_rows: bool
    on_read: Callable[[int], None] = lambda _bytes: None
    span: range | None = None
    """The part of its only file that is read. Lines then count from there."""
    lines: int = 0
    """How many that part has."""
    skipped: int = 0
    faults: list[str] = field(default_factory=list)
    """Those of the first rows that were skipped, each with its place."""

    def passages(self) -> Iterator[Passage]:
        for stream, format_ in self._streams():
            if format_ == "text":
                yield from self._whole_file(stream)
            else:
                for _, text in self._rows(stream, format_, document_of):
                    yield from _passages([text]) if text.strip() else ()

    def conversations(self) -> Iterator[tuple[str, Conversation]]:
        return self.rows(conversation_of)

    def rows(self, meaning: Callable[[Any, Any], T], files: Sequence[Location] = ()) -> Iterator[tuple[str, T]]:
        """Each after its place. `meaning` takes a row and the columns' names."""
        for stream, format_ in self._streams(files):
            if format_ == "text":
                raise InputError(f"{stream} has no rows by its ending. Leave it out, or set data.format, as to jsonl.")
            yield from self._rows(stream, format_, meaning)

    def pass_over(self, where: str, fault: str, hint: str = "Fix it") -> None:
        if not self.skips_bad_rows:
            raise InputError(f"{where}: {fault} {hint}, or set data.on_bad_row to skip.")
        self.skipped += 1
        if len(self.faults) < _FAULTS_KEPT:
            self.faults.append(f"{where}: {fault}")

    def _whole_file(self, stream: Stream) -> Iterator[Passage]:
        try:
            is_start = not (stream.span and stream.span.start)
            for text, begins, ends in _passages(stream.chunks()):
                yield Passage(text, begins and is_start, ends and not stream.is_cut_off)
        except BinaryFile:
            self.pass_over(str(stream), "this is a binary file.", "Leave it out with a pattern such as **/*.txt")

    def _streams(self, files: Sequence[Location] = ()) -> Iterator[tuple[Stream, str]]:
        for file in files or self.files:
            stream = Stream(file, self.origin.encoding, self.on_read)
            format_ = format_of(stream, self.origin.format)
            if own := part_of(stream, format_, self.span) if self.span else stream:
                self.lines = len(own.content.splitlines()) if own.content else 0
                yield own, format_

    def _rows(self, stream: Stream, format_: str, meaning: Callable[[Any, Any], T]) -> Iterator[tuple[str, T]]:
        for where, value in read_rows(stream, format_):
            try:
                if isinstance(value, BadRow):
                    raise value
                meant = meaning(value, self.origin.columns)
            except BadRow as fault:
                self.pass_over(where, str(fault))
            except RecursionError:
                self.pass_over(where, "it is nested too deeply.")
            else:
                yield where, meant


def _passages(chunks: Iterable[str]) -> Iterator[Passage]:
    """Cut where tokenizers cut anyway. The cuts follow from the text alone, and not from how it came in chunks."""
    text, begins = "", True
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * _PASSAGE:
            within = start + _PASSAGE, start + 2 * _PASSAGE
            found = _BETWEEN_WORDS.search(text, *within) or _AFTER_A_LINE.search(text, *within)
            cut = found.start() if found else within[1]
            yield Passage(text[start:cut], begins, False)
            start, begins = cut, False
        text = text[start:]
    if text:
        yield Passage(text, begins, True)
