"""Bringing a run's trackers up to date after the event."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raytrain.config.loader import load_tracking
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.secrets import redact
from raytrain.core.text import first_line
from raytrain.runs.folder import RunFolder
from raytrain.runs.record import insert_values, read_record
from raytrain.runs.recorder import note_hard_kill
from raytrain.runs.trackers import check_tracking, trackers_for
from raytrain.runs.trackers.base import Tracker


@dataclass(frozen=True)
class Synced:
    tracker: str
    values_sent: int
    error: str | None


def sync_trackers(run: RunFolder, overrides: Sequence[str]) -> list[Synced]:
    """Compare the whole record with each tracker, and send what it lacks and the status. A sweep's trials too."""
    if holder := run.lease.holder():
        raise RaytrainError(f"{run} is being trained by {holder}, which feeds its trackers. Sync it when that ends.")
    tracking = load_tracking(run.experiment_text(), str(run.experiment_file), overrides)
    check_tracking(tracking)
    if not trackers_for(tracking, run):
        raise InputError(
            f"{run} has no tracker. Name one, as in `tracking.tensorboard=true` or `tracking.mlflow={{}}`."
        )

    outcomes: dict[str, Synced] = {}
    for folder in [run, *run.trials()]:
        with folder.lease.held(str(folder)):
            note_hard_kill(folder)
            for tracker in trackers_for(tracking, folder, patient=True):
                so_far = outcomes.setdefault(tracker.name, Synced(tracker.name, 0, None))
                if so_far.error:
                    continue
                try:
                    outcomes[tracker.name] = replace(
                        so_far, values_sent=so_far.values_sent + _send_all(folder, tracker)
                    )
                except Exception as error:
                    outcomes[tracker.name] = replace(so_far, error=redact(str(error))[:300])
    return list(outcomes.values())


def _send_all(run: RunFolder, tracker: Tracker) -> int:
    tracker.load()
    tracker.open(warn=lambda _: None)  # `finish` meets the same fault, and raises it
    sent = tracker.log(read_record(run.record_file))
    tracker.finish(run.info()["status"])
    return sent


def add_scores(run: RunFolder, step: int, scores: dict[str, float]) -> list[str]:
    """Record what was measured after the event, and give warnings. While the run trains, only its trackers get it."""
    tracking, warnings = load_tracking(run.experiment_text(), str(run.experiment_file), []), []
    if is_training := bool(run.lease.holder()):
        warnings.append(f"{run} is being trained, so its metrics.jsonl does not get these scores.")
    else:
        with run.lease.held(str(run)):
            insert_values(run.record_file, step, scores)
    for tracker in trackers_for(tracking, run, patient=True):
        try:
            tracker.load()
            tracker.open(warnings.append)
            tracker.log([{"step": step, **scores}])
            if not is_training:
                tracker.finish(run.info()["status"])
        except Exception as error:
            warnings.append(f"{tracker.name} lacks these scores: {first_line(error)} `raytrain sync` sends them.")
    return warnings
