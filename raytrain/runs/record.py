"""metrics.jsonl: one line for each step that reported."""

import json
import math
from typing import Any

from raytrain.core.storage import GrowingFile, Location

Line = dict[str, Any]


def read_record(file: Location) -> list[Line]:
    lines = []
    for text in file.read().splitlines() if file.exists() else []:
        try:
            line = json.loads(text)
        except ValueError:  # the writer was killed in mid-line
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines


class RecordWriter:
    def __init__(self, file: Location, last_step: int) -> None:
        """Open the record, cut back to `last_step`: the steps after it are about to be taken again."""
        self.kept = [line for line in read_record(file) if line["step"] <= last_step]
        file.write("".join(json.dumps(line) + "\n" for line in self.kept).encode())
        self._file = GrowingFile(file)

    def add(self, step: int, values: dict[str, float]) -> Line:
        # JSON has no NaN and no infinity.
        line = {"step": step} | {name: v if math.isfinite(v) else None for name, v in values.items() if name != "step"}
        self._file.add(json.dumps(line))
        return line

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()
