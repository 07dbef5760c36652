"""The rows of each format, one after another."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from raytrain.core.errors import InputError
from raytrain.core.text import counted, first_line
from raytrain.data.reading.streams import LONGEST_ROW, Stream

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv"}
_FORMATS |= {".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow"}
_ROWS_IN_A_BATCH = 256
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class BadRow(Exception):
    """Says what is wrong with one row. The rest of its file can still be read."""


class FileRow(NamedTuple):
    where: str
    value: Any
    """A `BadRow` if it could not be read."""


class Repeated:
    """Stands for a field that a row has twice, with different values. That is a fault only where the field is used."""


def record(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Like `dict`, which would keep the last of two values in silence."""
    if len(fields := dict(pairs)) < len(pairs):
        fields = {}
        for name, value in pairs:
            if fields.get(name) in (None, "", value):
                fields[name] = value
            elif value not in (None, ""):
                fields[name] = Repeated()
    return fields


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=record)  # a tab in a string does no harm


def format_of(stream: Stream, stated: str) -> str:
    return _FORMATS.get(stream.ending, "text") if stated == "auto" else stated


def read_rows(stream: Stream, format_: str) -> Iterator[FileRow]:
    if format_ in ("csv", "tsv"):
        return _separated_rows(stream, "\t" if format_ == "tsv" else ",")
    if format_ in ("parquet", "arrow"):
        return _table_rows(stream, format_)
    return _json_lines(stream) if format_ == "jsonl" else _JsonValues(stream).rows()


def _json_lines(stream: Stream) -> Iterator[FileRow]:
    name = str(stream)
    for number, line in enumerate(stream.lines(), start=1):
        if line := line.strip().removeprefix("\ufeff"):  # joined files have a mark in the middle
            try:
                value = DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                hint = " Set data.format to json if rows span lines." * (line in ("[", "{"))
                value = BadRow(f"not valid JSON ({getattr(error, 'msg', 'it is too large or deep')}).{hint}")
            yield FileRow(f"{name}:{number}", value)


class _JsonValues:
    """A list of rows, or rows one after another, without holding the whole file."""

    def __init__(self, stream: Stream) -> None:
        self._name, self._chunks = str(stream), stream.chunks()
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[FileRow]:
        if is_list := self._peek() == "[":
            self._advance(self._at + 1)
        while (upcoming := self._peek()) and not (is_list and upcoming == "]"):
            where, value = f"{self._name}:{self._line}", self._value()
            wrapped = value.get("data") or value.get("rows") if isinstance(value, dict) and not is_list else None
            if isinstance(wrapped, list):
                yield from (FileRow(f"{self._name}, row {number}", row) for number, row in enumerate(wrapped, start=1))
            else:
                yield FileRow(where, value)
        if is_list:
            self._advance(self._at + len(upcoming))
            if not upcoming or self._peek():
                fault = "there is more after the list" if upcoming else "the list is not closed"
                raise InputError(f"{self._name}:{self._line}: {fault}. Is the file whole, and one list?")

    def _peek(self) -> str:
        while True:
            self._advance(_BETWEEN_VALUES.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                line = self._line + self._text.count("\n", self._at, getattr(error, "pos", self._at))
                if len(self._text) - self._at > LONGEST_ROW or not self._read_more():
                    raise InputError(
                        f"{self._name}:{line}: not valid JSON ({getattr(error, 'msg', 'it is too large or deep')}), "
                        "or a row of more than 64 MB. Fix it, or for plain text set data.format to text."
                    ) from None
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long row is not parsed over and over."""
        held, added = self._text[self._at :], ""
        while len(added) <= len(held) and (chunk := next(self._chunks, "")):
            added += chunk
        self._text, self._at = held + added, 0
        return bool(added)


def _separated_rows(stream: Stream, usual: str) -> Iterator[FileRow]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines, before, stated = stream.lines(), 0, None
    for head in lines:
        if hint := re.fullmatch(r"sep=(.)\s*", head):  # Excel's
            stated = hint[1]
        elif head.strip():
            break
        before += 1
    else:
        return
    unquoted = re.sub(r'"[^"]*"', "", head)
    delimiter = stated or max(usual + ",;\t|", key=unquoted.count)
    dialect: dict[str, Any] = {"strict": True, "skipinitialspace": f"{delimiter} " in unquoted}
    lines = chain([head], lines)
    read: Any = csv.reader(lines, delimiter=delimiter, **dialect)
    if delimiter == "\t":
        read = _TabFields(lines, is_csv=usual != "\t")
    header: list[str] = []
    name = str(stream)
    while True:
        where = f"{name}:{before + read.line_num + 1}"
        try:
            fields = next(read)
        except StopIteration:
            return
        except BadRow as ambiguity:
            yield FileRow(where, ambiguity)
            continue
        except csv.Error as error:
            raise InputError(
                f'{where}: a quote is not closed properly ({error}). Within a field, write it as "".'
            ) from None
        if not header:
            header = _without_empty_end(fields)
        elif any(field.strip() for field in fields) and not _is_header_again(fields, header):
            counts = f"it has {len(fields)} fields, and the header on line {before + 1} has {len(header)}"
            fault = f"{counts}. Nothing may stand above the header, and a field that holds `{delimiter}` needs quotes."
            yield FileRow(
                where, record([*zip(header, fields, strict=False)]) if _fits(fields, len(header)) else BadRow(fault)
            )


class _TabFields:
    """Spreadsheets quote a field as in CSV, and most other programs never do: their fields may begin with a quote."""

    def __init__(self, lines: Iterator[str], *, is_csv: bool) -> None:
        self._lines, self._ahead, self.line_num = lines, list[str](), 0
        self._is_csv, self._width = is_csv, 0

    def __next__(self) -> list[str]:
        taken: list[str] = []

        def feed() -> Iterator[str]:
            while len(taken) < 10_000 and (line := self._ahead.pop() if self._ahead else next(self._lines, "")):
                taken.append(line)
                yield line

        try:
            quoted = next(csv.reader(feed(), delimiter="\t", strict=True))
        except csv.Error:
            quoted = None
        first, *others = (line.removesuffix("\n").split("\t") for line in taken)
        width = self._width = self._width or len(_without_empty_end(quoted or first))
        if quoted is None or (_fits(first, width) and not _fits(quoted, width)):
            self._ahead += reversed(taken[1:])
            self.line_num += 1
            return first
        self.line_num += len(taken)
        # A line that begins with a tab is indented text.
        could_be_rows = all(row[0] and _fits(row, width) for row in (first, *others) if row != [""])
        if others and could_be_rows and not self._is_csv:
            raise BadRow(
                f"a quote here closes {counted(len(others), 'line')} further down, so this may be one row or several. "
                'If it is one, set data.format to csv. Otherwise write a field that begins with a quote as """So"" on".'
            )
        return quoted


def _fits(fields: list[str], width: int) -> bool:
    return len(_without_empty_end(fields)) <= width <= len(fields)


def _is_header_again(fields: list[str], header: list[str]) -> bool:
    """As where files were joined. Under a single column, it could as well be a row."""
    return len(header) > 1 and [fields[0].removeprefix("\ufeff"), *fields[1 : len(header)]] == header


def _without_empty_end(fields: list[str]) -> list[str]:
    return fields[: max((place + 1 for place, field in enumerate(fields) if field.strip()), default=0)]


def _table_rows(stream: Stream, format_: str) -> Iterator[FileRow]:
    import pyarrow
    import pyarrow.parquet

    with stream.opened() as file:
        source = io.BytesIO(file.read()) if stream.compression else file  # a table is read from its end
        try:
            if format_ == "parquet":
                table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
                groups, before = _row_groups(table.metadata, stream.span)
                batches = table.iter_batches(_ROWS_IN_A_BATCH, groups, use_threads=False) if groups else []
            else:
                batches, before = pyarrow.ipc.open_stream(source), 0
            name, rows = str(stream), (row for batch in batches for row in _records(batch))
            for number, row in enumerate(rows, start=before + 1):
                yield FileRow(f"{name}, row {number}", row)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{stream} cannot be read as {format_}: {first_line(error)}") from None


def _row_groups(metadata: Any, span: range | None) -> tuple[list[int], int]:
    """Those that begin within the span, and the number of rows before them."""
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    own = [
        number
        for number, group in enumerate(groups)
        if group.num_rows and (span is None or group.column(0).data_page_offset in span)
    ]
    return own, sum(group.num_rows for group in groups[: min(own, default=0)])


def _records(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
        yield record([*zip(names, map(_without_fillers, values), strict=True)])


def _without_fillers(value: Any) -> Any:
    """A table gives each object in a column all the keys that any has, with nulls. It gives a map as pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_fillers(item) for key, item in value.items() if item is not None}
    return [_without_fillers(item) for item in value] if isinstance(value, list) else value
