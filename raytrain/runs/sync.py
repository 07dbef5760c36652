"""Bringing a run's trackers up to date after the event."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raytrain.config.loader import load_tracking
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.secrets import redact
from raytrain.runs.folder import RunFolder
from raytrain.runs.record import read_record
from raytrain.runs.recorder import note_hard_kill
from raytrain.runs.trackers import check_installed, trackers_for


@dataclass(frozen=True)
class Synced:
    tracker: str
    values_sent: int
    error: str | None


def sync_trackers(run: RunFolder, overrides: Sequence[str]) -> Iterator[Synced]:
    """Compare the whole record with each tracker, and send what it lacks and the run's status."""
    if holder := run.claim.holder():
        raise RaytrainError(f"{run} is being trained by {holder}, which feeds its trackers. Sync it when that ends.")
    tracking, source = load_tracking(run.experiment_file.read().decode(), str(run.experiment_file), overrides)
    check_installed(tracking)
    if not (trackers := trackers_for(tracking, run, patient=True)):
        raise InputError(
            f"{run} has no tracker. Name one, as in `tracking.tensorboard=true` or `tracking.mlflow={{}}`."
        )

    with run.claim.held(str(run)):
        note_hard_kill(run)
        lines = read_record(run.record_file)
        for tracker in trackers:
            try:
                tracker.load()
                tracker.open()
                sent = tracker.log(lines)
                tracker.finish(run.info()["status"])
            except Exception as error:
                yield Synced(tracker.name, 0, redact(str(error), source.environment)[:300])
            else:
                yield Synced(tracker.name, sent, None)
