"""Parts of a file that can be read without what comes before them. A row belongs to the span that it begins in."""

import json
import re
from dataclasses import replace

from raytrain.config.schema.data import DataOrigin
from raytrain.data.reading.rows import format_of
from raytrain.data.reading.streams import Stream
from raytrain.storage.location import Location

_BLOCK, _LOOK_BACK = 1 << 16, 2
_AFTER_A_LINE = re.compile(rb"(?<=\n)(?=.)|(?<=\r)(?=[^\n])", re.DOTALL)
_WHERE_TOKENIZERS_CUT = re.compile(rb"(?<=\w)(?= \w)|(?<=[!-~]\n)(?=[!-~])")
_BETWEEN_CHARACTERS = re.compile(rb"(?<!\r)(?=[^\x80-\xbf])")


def splittable_format(file: Location, origin: DataOrigin) -> str | None:
    """None for a file that must be read from its start."""
    format_ = format_of(stream := Stream(file), origin.format)
    is_splittable = format_ in ("text", "jsonl", "parquet") and not stream.compression and origin.encoding == "auto"
    return format_ if is_splittable else None


def part_of(stream: Stream, format_: str, span: range) -> Stream | None:
    """None if nothing begins within the span."""
    if format_ == "parquet":
        return replace(stream, span=span)
    file, size = stream.file, stream.file.size()
    if not json.detect_encoding(file.read_spans([range(4)])[0]).startswith("utf-8"):
        return None if span.start else stream
    own = range(*(_boundary(file, place, size, at_lines=format_ == "jsonl") for place in (span.start, span.stop)))
    return replace(stream, span=own, content=file.read_spans([own])[0], is_cut_off=own.stop < size) if own else None


def lines_before(file: Location, span: range) -> int:
    """It reads all up to there, so it is for errors."""
    blocks = (range(start, min(start + (16 << 20), span.start)) for start in range(0, span.start, 16 << 20))
    return sum(file.read_spans([block])[0].count(b"\n") for block in blocks)


def _boundary(file: Location, place: int, size: int, *, at_lines: bool) -> int:
    patterns = [_AFTER_A_LINE] if at_lines else [_WHERE_TOKENIZERS_CUT, _BETWEEN_CHARACTERS]
    for start in range(place, size, _BLOCK) if place else ():
        (block,) = file.read_spans([range(start - _LOOK_BACK, start + _BLOCK)])
        for found in filter(None, (pattern.search(block, _LOOK_BACK) for pattern in patterns)):
            return start - _LOOK_BACK + found.start()
    return place and size
