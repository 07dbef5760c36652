"""The table of runs, and one run's status."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from raytrain.core.text import counted
from raytrain.runs.folder import TRIALS, rollback_text, slow_worker_text
from raytrain.runs.overview import Details, Failure, RunRow
from raytrain.storage.location import Location
from raytrain.terminal.curve import curve
from raytrain.terminal.output import Output, aligned
from raytrain.terminal.summary import time_rows

_WIDEST_CURVE = 60
_ATTEMPTS_SHOWN = 5


def show_rows(rows: Sequence[RunRow], storage: Location, output: Output) -> None:
    if not rows:
        output.line(f"There are no runs in {storage}. --storage names another place.")
        return
    head, *lines = aligned([["Run", "Status", "Step", "train/loss", "val/loss", "Created"], *map(_cells, rows)])
    output.line(head, style="bold")
    for line in lines:
        output.line(line)
    for row in rows:
        if row.error:
            output.warning(row.error)


def show_details(details: Details, output: Output) -> None:
    result = details.result
    output.labelled("Run", f"{result.run}, {result.status}" + (f" in {details.writer}" if details.writer else ""))
    output.labelled("Folder", result.path)
    if start := details.start:
        output.labelled(
            "From", f"{start['run']} at step {start['step']:,}{', its weights only' * start['weights_only']}"
        )
    output.labelled("Step", _progress(details))
    if losses := [
        f"{name} {_number(result.metrics[name])}" for name in ("train/loss", "val/loss") if name in result.metrics
    ]:
        output.labelled("Loss", ", ".join(losses))
    if details.losses[1:]:
        width = min(_WIDEST_CURVE, max(output.console.width - 20, 20))
        for line in curve(details.losses, width, ascii_only=output.console.options.ascii_only):
            output.labelled("", line)
    steps = [f"{step:,}{' (best)' * (step == details.best_checkpoint)}" for step in details.checkpoints]
    output.labelled(
        "Saved",
        f"{'checkpoints at steps' if steps[1:] else 'a checkpoint at step'} {'; '.join(steps)}"
        if steps
        else "no checkpoint",
    )
    for fault in details.damage:
        output.labelled("Damaged", fault)
    for label, text in time_rows(result):
        output.labelled(label, text)
    if slow := details.slow_worker:
        output.labelled("Slow", slow_worker_text(slow))
    for rollback in details.rollbacks[-_ATTEMPTS_SHOWN:]:
        output.labelled("Rollback", rollback_text(rollback))
    _show_attempts(details, output)
    if result.mlflow_run_id:
        output.labelled("MLflow", result.mlflow_run_id)
    if failures := details.failures:
        output.labelled("Error", _failure(failures[0]))
        if failures[-1].message != failures[0].message:
            output.labelled("Latest", _failure(failures[-1]))
    if result.status in ("stopped", "failed") and details.checkpoints and f"/{TRIALS}/" not in result.run:
        output.labelled("Resume", f"Submitting the same file again goes on after step {details.checkpoints[-1]:,}.")


def _cells(row: RunRow) -> list[str]:
    metrics = row.metrics or {}
    step = f"{row.step:,}/{row.max_steps:,}" if row.max_steps else ""
    losses = [_number(metrics[name]) if name in metrics else "" for name in ("train/loss", "val/loss")]
    status = row.status if row.trials is None else f"{row.status} ({counted(row.trials, 'trial')})"
    return [row.run, status, step, *losses, _local_time(row.created)]


def _progress(details: Details) -> str:
    result, total = details.result, details.max_steps
    parts = [f"{result.step:,}" + (f" of {total:,} ({result.step * 100 // total}%)" if total else "")]
    if rate := result.metrics.get("perf/tokens_per_s"):
        parts.append(f"{rate:,.0f} tokens/s")
    if result.status == "running" and total and (step_time := result.metrics.get("perf/step_time_s")):
        parts.append(f"{timedelta(seconds=round(step_time * (total - result.step)))} left")
    return ", ".join(parts)


def _show_attempts(details: Details, output: Output) -> None:
    output.labelled("Restarts", str(details.restarts))
    numbered = list(enumerate(details.attempts, start=1))
    for number, attempt in numbered[-_ATTEMPTS_SHOWN:] if details.restarts else ():
        began = "not started" if attempt["from_step"] is None else f"after step {attempt['from_step']:,}"
        workers, ended = (
            counted(attempt["circumstances"]["workers"], "worker"),
            (attempt["ended"] or "").partition("\n")[0],
        )
        output.labelled("", f"{number}. {_local_time(attempt['started'])}, {workers}, {began}. {ended}".rstrip())


def _failure(failure: Failure) -> str:
    return f"in attempt {failure.attempt}{'' if failure.rank is None else f', rank {failure.rank}'}: {failure.message}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _local_time(stamp: str) -> str:
    try:
        return f"{datetime.fromisoformat(stamp).astimezone():%F %H:%M}"
    except ValueError:
        return ""
