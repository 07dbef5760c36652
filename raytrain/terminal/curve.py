"""A curve in a few lines of text."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

_HEIGHT = 8
_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = " ....::::"


def curve(points: Sequence[tuple[int, float]], width: int, *, ascii_only: bool) -> list[str]:
    """Each column is the mean of its steps, or repeats the one before if it has none."""
    (first, _), (last, _) = points[0], points[-1]
    columns = defaultdict(list)
    for step, value in points:
        columns[(step - first) * (width - 1) // max(last - first, 1)].append(value)
    means: list[float] = []
    for column in range(width):
        means.append(statistics.fmean(columns[column]) if columns[column] else means[-1])

    low, high, bars = min(means), max(means), _ASCII_BARS if ascii_only else _BARS
    eighths = [1 + round((mean - low) / (high - low or 1) * (8 * _HEIGHT - 1)) for mean in means]
    labels = {_HEIGHT - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    margin = max(map(len, labels.values()))
    rows = []
    for row in reversed(range(_HEIGHT)):
        cells = "".join(bars[min(max(level - 8 * row, 0), 8)] for level in eighths)
        rows.append(f"{labels.get(row, ''):>{margin}} {cells}".rstrip())
    start = f"step {first:,}"
    return [*rows, f"{'':{margin}} {start}{last:>{max(width - len(start), 1)},}"]
