"""A sweep's trials: a live table while they run, and their ranking."""

import csv
import json
import shlex
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

from rich.console import Group
from rich.live import Live
from rich.text import Text

from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.variants import trial_count
from raytrain.core.text import brief, counted, inert_cell
from raytrain.runs.folder import RunFolder
from raytrain.runs.sweeps.trials import SweepResult, Trial, best_of, ranked
from raytrain.terminal.messages import MessageView
from raytrain.terminal.output import Output, aligned, printable
from raytrain.terminal.summary import Rows, tracker_rows

TRIALS_SHOWN = 20
_WIDEST_CELL = 40
_STYLES = {"running": "cyan", "failed": "red", "invalid": "yellow", "stopped": "dim"}


class SweepView(MessageView):
    """The live table is drawn by a thread of its own."""

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._trials: dict[int, Trial] = {}
        self._metric, self._mode, self._planned = "", "min", 0
        self._changing = threading.Lock()
        self._live = Live(
            get_renderable=self._table,
            console=output.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )

    def close(self) -> None:
        with suppress(OSError):  # the terminal has been closed
            self._live.stop()

    def sweep_begun(self, sweep: RunFolder, experiment: Experiment, trials: Sequence[Trial]) -> None:
        assert experiment.sweep and experiment.sweep.direction
        self._trials = {trial.number: trial for trial in trials}
        self._metric, self._mode, self._planned = (
            experiment.sweep.metric,
            experiment.sweep.direction,
            trial_count(experiment),
        )
        settled = sum(trial.is_settled for trial in trials)
        self._output.labelled("Sweep", f"{sweep}, resuming with {settled:,} done" if trials else str(sweep))
        self._output.labelled("Search", describe_search(experiment))
        if self._output.console.is_interactive:
            self._live.start()

    def trial_changed(self, trial: Trial) -> None:
        self._hold(trial)
        if self._live.is_started:
            return
        if trial.status == "running":
            values = " ".join(f"{key}={brief(value)}" for key, value in trial.parameters.items())
            self._output.line(f"trial {trial.number} {'resumes' if trial.step else 'starts'}: {values}")
        elif trial.status in ("failed", "invalid"):
            self._output.line(
                f"trial {trial.number} {'failed' if trial.status == 'failed' else 'is invalid'}: {_gist(trial)}"
            )
        else:
            self._output.line(
                f"trial {trial.number} {_status(trial)} at step {trial.step:,}  {self._metric} {_value(trial)}"
            )

    def trial_reported(self, trial: Trial, values: dict[str, float]) -> None:
        self._hold(trial)
        if not self._live.is_started and self._metric in values:
            self._output.line(
                f"trial {trial.number} step {trial.step}/{trial.max_steps}  {self._metric} {_value(trial)}"
            )

    def _hold(self, trial: Trial) -> None:
        with self._changing:
            self._trials[trial.number] = trial

    def _table(self) -> Group:
        """Those that run, then the best of the rest, as far as the screen has room."""
        with self._changing:
            trials = list(self._trials.values())
        running = [trial for trial in trials if trial.status == "running"]
        shown = [*running, *ranked((trial for trial in trials if trial.status != "running"), self._mode)]
        best = best_of((trial for trial in trials if trial.status != "running"), self._mode)
        lines = [*_lines(shown[: max(self._output.console.height - 6, 3)], self._metric, best)]
        ended = sum(trial.is_settled for trial in trials)
        lines.append((f"{ended:,} of {counted(self._planned, 'trial')} done, {len(running):,} running", ""))
        return Group(*(Text(text, style, no_wrap=True, overflow="ellipsis") for text, style in lines))


def describe_search(experiment: Experiment) -> str:
    assert experiment.sweep
    sweep = experiment.sweep
    is_a_grid = all("grid" in space for space in sweep.parameters.values())
    goal = f"{'lowest' if sweep.direction == 'min' else 'highest'} {sweep.metric}"
    parts = [
        f"{counted(trial_count(experiment), 'trial')} for the {goal}",
        f"{'grid' if is_a_grid else sweep.search.type} search",
    ]
    parts += [f"{sweep.scheduler.type} scheduler"] * sweep.stops_early
    parts += [f"within {sweep.time_budget}{'' if isinstance(sweep.time_budget, str) else ' s'}"] * bool(
        sweep.time_budget
    )
    return ", ".join(parts)


def show_trials(result: SweepResult, output: Output, *, most: int | None = None) -> None:
    shown = result.trials[:most]
    for text, style in _lines(shown, result.metric, result.best):
        output.line(text, style)
    if hidden := len(result.trials) - len(shown):
        output.line(f"... and {hidden:,} more: {shlex.join(['raytrain', 'trials', result.path])}")
    for trial in sorted(shown, key=lambda trial: trial.number):
        if trial.status in ("failed", "invalid"):
            output.line(f"trial {trial.number}: {_gist(trial)}")


def show_sweep(result: SweepResult, error: str | None, output: Output) -> None:
    show_trials(result, output, most=TRIALS_SHOWN)
    for label, text in [*sweep_rows(result), *([("Error", error)] if error and result.status == "failed" else [])]:
        output.labelled(label, text)


def sweep_rows(result: SweepResult, experiment: Experiment | None = None) -> Rows:
    done = sum(trial.is_settled for trial in result.trials)
    yield result.status.capitalize(), f"{result.run}, {done:,} of {counted(result.planned_trials, 'trial')} done"
    if best := result.best:
        yield "Best", f"trial {best.number}, {result.metric} {_value(best)} at step {best.step:,}"
        yield "", shlex.join(["raytrain", "submit", f"{result.path}/best.yaml"])
    yield "Folder", result.path
    yield from tracker_rows(result, experiment) if experiment else ()


def write_csv(result: SweepResult, stream: IO[str]) -> None:
    keys = _swept_keys(result.trials)
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(["rank", "trial", "status", "step", result.metric, *keys, "reason", "path"])
    for rank, trial in enumerate(result.trials, start=1):
        own = (trial.parameters.get(key, "") for key in keys)
        values = [json.dumps(v) if isinstance(v, dict | list | bool | None) else v for v in own]
        cells = [rank, trial.number, _status(trial), trial.step, trial.value, *values, trial.reason, trial.path]
        writer.writerow([printable(inert_cell(cell)) if isinstance(cell, str) else cell for cell in cells])


def _lines(trials: Sequence[Trial], metric: str, best: Trial | None) -> Iterator[tuple[str, str]]:
    keys = _swept_keys(trials)
    rows = [["Trial", "Status", "Step", metric, *keys]]
    for trial in trials:
        step = f"{trial.step:,}/{trial.max_steps:,}" if trial.max_steps else ""
        values = [_cut(brief(trial.parameters.get(key, "-"))) for key in keys]
        rows.append([f"{trial.number}{' *' * (trial is best)}", _status(trial), step, _value(trial), *values])
    styles = ["bold", *("green" if trial is best else _STYLES.get(trial.status, "") for trial in trials)]
    return zip(aligned(rows), styles, strict=True)


def _swept_keys(trials: Sequence[Trial]) -> list[str]:
    """A trial lacks those that do not apply to it."""
    most_first = sorted(trials, key=lambda trial: -len(trial.parameters))
    return list(dict.fromkeys(key for trial in most_first for key in trial.parameters))


def _status(trial: Trial) -> str:
    return "stopped early" if trial.stopped_early else trial.status


def _value(trial: Trial) -> str:
    if trial.value is None:
        return "-"
    return f"{trial.value:,.0f}" if abs(trial.value) >= 1000 else f"{trial.value:#.5g}"


def _gist(trial: Trial) -> str:
    """A traceback says most in its last line."""
    lines = (trial.reason or "").splitlines() or [""]
    return f"{lines[0]} {lines[-1]}" if "Traceback (most recent call last):" in lines else lines[0]


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST_CELL else f"...{text[3 - _WIDEST_CELL :]}"
