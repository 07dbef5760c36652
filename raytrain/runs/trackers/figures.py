"""Pictures of a run's tables."""

from collections.abc import Sequence
from typing import Any

_MOST_CLASSES_WITH_NUMBERS, _LONGEST_NAME = 20, 30


def confusion_figure(names: Sequence[str], counts: Sequence[Sequence[int]]) -> Any:
    """A row for each true class, shaded by the shares of its samples."""
    import numpy as np
    from matplotlib.figure import Figure

    matrix, side = np.array(counts), min(3 + 0.4 * len(names), 20)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    figure = Figure((side, side), layout="constrained")
    axes, shown = figure.add_subplot(xlabel="predicted", ylabel="true"), [name[:_LONGEST_NAME] for name in names]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), shown, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), shown, parse_math=False)
    for (row, column), count in np.ndenumerate(matrix) if len(names) <= _MOST_CLASSES_WITH_NUMBERS else ():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=color)
    return figure
