"""metrics.jsonl: one line for each step that reported.

Steps only rise, so whatever concerns the end of a run is read from the end, at the same cost however long it has been.
"""

import io
import json
import math
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

from raytrain.storage.growing_file import GrowingFile
from raytrain.storage.location import Location

Line = dict[str, Any]
_MOST_STEPS, _LARGEST = 10**15, 1e300
"""Beyond the second, a sum of values would overflow."""
_BLOCK_BYTES, _READ_WHOLE_BYTES, _LINES_OF_A_BLOCK = 1 << 17, 2 << 20, 8


def read_record(file: Location, after: int = -1) -> list[Line]:
    lines = (line for _, line in _backwards(file))
    return list(takewhile(lambda line: line["step"] > after, lines))[::-1]


def latest_values(file: Location, *names: str) -> Line:
    found: Line = {}
    for _, block in _blocks_backwards(file):
        for name in (name for name in names if name not in found):
            if (mention := block.rfind(json.dumps(name).encode())) >= 0:
                lines = _lines_backwards(block[: block.find(b"\n", mention) + 1 or None])
                found |= next(({name: line[name]} for _, line in lines if name in line), {})
        if len(found) == len(names):
            break
    return found


def outline_of(file: Location) -> list[Line]:
    """All of a short record. Of a long one its end, lines from all along it, and the last that has each metric."""
    lines, kinds, read = list[Line](), set[bytes](), 0
    for _, block in _blocks_backwards(file):
        # Without their numbers, the lines of a block are of very few kinds.
        bare = block.translate(None, b"0123456789.e+-").split(b"\n")
        is_whole, read = read < _READ_WHOLE_BYTES or not kinds.issuperset(bare), read + len(block)
        lines += islice((line for _, line in _lines_backwards(block)), None if is_whole else _LINES_OF_A_BLOCK)
        kinds.update(bare)
    return lines[::-1]


def insert_values(file: Location, step: int, values: dict[str, float]) -> None:
    """At any step. A value that the step has already stands."""
    held = {name for line in read_record(file, after=step - 1) if line["step"] == step for name in line}
    if new := {name: value if math.isfinite(value) else None for name, value in values.items() if name not in held}:
        content, end = file.read(), _end_of_step(file, step)
        file.write(content[:end] + json.dumps({"step": step} | new).encode() + b"\n" + content[end:])


def _end_of_step(file: Location, step: int) -> int:
    return next((end for end, line in _backwards(file) if line["step"] <= step), 0)


def _backwards(file: Location) -> Iterator[tuple[int, Line]]:
    return ((start + end, line) for start, block in _blocks_backwards(file) for end, line in _lines_backwards(block))


def _blocks_backwards(file: Location) -> Iterator[tuple[int, bytes]]:
    """Of whole lines, each with its start. A store's file is replaced as it grows, so that is read at once."""
    if not file.exists():
        return
    with file.open_reader() if file.local else io.BytesIO(file.read()) as reader:
        end, size = reader.seek(0, io.SEEK_END), _BLOCK_BYTES
        while end:
            reader.seek(start := max(end - size, 0))
            block = reader.read(end - start)
            skipped = (block.find(b"\n") + 1 or len(block)) if start else 0
            size = 2 * size if start and skipped == len(block) else _BLOCK_BYTES
            if skipped < len(block) or not start:
                yield (end := start + skipped), block[skipped:]


def _lines_backwards(content: bytes) -> Iterator[tuple[int, Line]]:
    """Each line with the place where it ends, but for damaged ones, such as one that a killed writer has cut short."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        try:
            line = json.loads(content[start:end])
        except (ValueError, RecursionError):
            line = None
        if _is_sound(line):
            yield end, line
        end = start


def _is_sound(line: Any) -> bool:
    if not isinstance(line, dict) or type(line.get("step")) is not int or not 0 <= line["step"] <= _MOST_STEPS:
        return False
    return all(value is None or (type(value) in (int, float) and abs(value) <= _LARGEST) for value in line.values())


class RecordWriter:
    def __init__(self, file: Location, last_step: int) -> None:
        """Open the record, cut back to `last_step`: the steps after it are about to be taken again."""
        self._file = GrowingFile(file, keep_bytes=_end_of_step(file, last_step))
        self._last = {name: value for line in read_record(file, after=last_step - 1) for name, value in line.items()}

    def add(self, step: int, values: dict[str, float]) -> Line | None:
        """Callbacks may log again at a step that has its line, as training ends or resumes. The first value stands."""
        held = self._last if self._last.get("step") == step else {"step": step}
        # JSON has no NaN and no infinity.
        new = {name: value if abs(value) <= _LARGEST else None for name, value in values.items() if name not in held}
        if not new:
            return None
        self._last, line = held | new, {"step": step} | new
        self._file.add_line(json.dumps(line))
        return line

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()

    def abandon(self) -> None:
        self._file.abandon()
