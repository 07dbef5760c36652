"""Pictures of a sweep: the trials' curves, and the metric against each parameter."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.config.sweep.space import Parameter, Point, Space
from raytrain.core.secrets import masked
from raytrain.core.text import brief
from raytrain.runs.folder import RunFolder
from raytrain.runs.record import read_record
from raytrain.runs.sweeps.trials import Trial

_MOST_CURVES, _MOST_POINTS_IN_A_CURVE = 200, 500
_LOOKS: dict[str, dict[str, Any]] = {
    "best": {"color": "#d55e00", "zorder": 4},
    "finished": {"color": "#0072b2", "zorder": 3},
    "not finished": {"color": "#999999", "zorder": 2},
}


def write_plots(
    sweep: RunFolder,
    space: Space,
    metric: str,
    best: Trial | None,
    trials: Sequence[Trial],
    points: Mapping[int, Point],
) -> None:
    if not best:
        return
    from matplotlib import rc_context

    scored = [best, *(trial for trial in trials if trial.value is not None and trial.number != best.number)]
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figures = {"curves": _curves(sweep, metric, scored[:_MOST_CURVES])}
        for parameter in space.parameters:
            figures[f"by-{re.sub(r'[^a-zA-Z0-9_.-]', '_', parameter.key)[:100]}"] = _scatter(
                parameter, metric, scored, points
            )
        for name, figure in figures.items():
            figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
            (sweep.plots / f"{name}.png").write(picture.getvalue())


def _curves(sweep: RunFolder, metric: str, trials: Sequence[Trial]) -> Any:
    axes = _axes("optimizer step", metric)
    for trial in trials:
        lines = [line for line in read_record(sweep.trial(trial.number).record_file) if line.get(metric) is not None]
        lines = lines[:: -(len(lines) // _MOST_POINTS_IN_A_CURVE + 1)]
        steps, values = [line["step"] for line in lines], [line[metric] for line in lines]
        axes.plot(steps, values, marker="o", markevery=[0], markersize=4, linewidth=1.3, **_look(trial, trials[0]))
        _number(axes, trial, steps[0], len(trials))
    return _with_legend(axes)


def _scatter(parameter: Parameter, metric: str, trials: Sequence[Trial], points: Mapping[int, Point]) -> Any:
    axes = _axes(parameter.key, f"last {metric}")
    for trial in (trial for trial in trials if parameter.key in trial.parameters):
        place = points[trial.number][parameter.key]
        axes.scatter([place], [trial.value], s=36, **_look(trial, trials[0]))
        _number(axes, trial, place, len(trials))
    if parameter.has_options:
        labels = [brief(masked(option))[:40] for option in parameter.values]
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 60 else {}
        axes.set_xticks(parameter.extremes(), labels, **slant)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif parameter.is_log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}" if parameter.values[1] < 10 * parameter.values[0] else "")
    return _with_legend(axes)


def _axes(x_label: str, y_label: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4.2), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.2)
    return axes


def _look(trial: Trial, best: Trial) -> dict[str, Any]:
    group = "best" if trial is best else "finished" if trial.status == "finished" else "not finished"
    return _LOOKS[group] | {"label": group}


def _number(axes: Any, trial: Trial, x: float, among: int) -> None:
    if among <= 30:
        axes.annotate(str(trial.number), (x, trial.value), (5, 0), textcoords="offset points", va="center", size=8)


def _with_legend(axes: Any) -> Any:
    handles, labels = axes.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    axes.figure.legend(once.values(), once.keys(), loc="outside upper center", ncols=3, frameon=False)
    return axes.figure
