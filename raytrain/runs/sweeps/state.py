"""The sweep state: the driver's side of a sweep's folder."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from raytrain.config import yaml12
from raytrain.config.plan import Start
from raytrain.config.schema.base import seconds
from raytrain.config.schema.experiment import Experiment, suffixed_name
from raytrain.config.sweep.space import Point
from raytrain.config.sweep.variants import space_of, trial_count, varied_settings
from raytrain.core.secrets import masked, redact
from raytrain.runs.admission import apply_retention
from raytrain.runs.catalog import first_info, provenance
from raytrain.runs.documents import encode
from raytrain.runs.folder import RunFolder, Status
from raytrain.runs.heartbeat import LeaseError
from raytrain.runs.identity import Identity
from raytrain.runs.lease import HeldLease
from raytrain.runs.record import RecordWriter
from raytrain.runs.sweeps.plots import write_plots
from raytrain.runs.sweeps.trials import Trial, best_of, read_trial, scheduler_stop, sweep_result
from raytrain.runs.trackers import trackers_for
from raytrain.runs.trackers.mirror import Mirrors
from raytrain.runs.writing import writing

Warn = Callable[[str], None]
_NOTE_TIME_EVERY_S = 5.0


class SweepState:
    """What is known of the trials, kept in step with the folder."""

    def __init__(self, experiment: Experiment, sweep: RunFolder, held_lease: HeldLease, warn: Warn) -> None:
        assert experiment.sweep and experiment.sweep.direction
        self.sweep, self.metric, self.mode = sweep, experiment.sweep.metric, experiment.sweep.direction
        self._experiment, self._space, self._held_lease = experiment, space_of(experiment), held_lease
        self._warn = warn
        self.trials = {trial.number: trial for trial in (read_trial(run, self.metric) for run in sweep.trials())}
        self.points: dict[int, Point] = {n: sweep.trial(n).info()["trial"]["point"] for n in self.trials}
        self._began = time.monotonic() - sweep.info().get("seconds", 0)
        self._noted_at = time.monotonic()
        self._record = RecordWriter(sweep.record_file, last_step=self._settled_count())
        self._mirrors = self._mirrors_of(sweep)
        self._mirrors.start()

    @property
    def seconds(self) -> float:
        """How long the sweep has run, over all its submits."""
        return time.monotonic() - self._began

    @property
    def has_time_left(self) -> bool:
        return self.seconds < _budget_s(self._experiment)

    @property
    def best(self) -> Trial | None:
        return best_of(self.trials.values(), self.mode)

    def unsettled(self, count: int) -> list[int]:
        """Which of the first so many trials are to be run. If none has a result, those that failed get another try."""
        if not self.best:
            for trial in list(self.trials.values()):
                if trial.status in ("failed", "invalid"):
                    self._amend(self.sweep.trial(trial.number), is_settled=False)
                    self.trials[trial.number] = replace(trial, is_settled=False)
        return [n for n in range(1, count + 1) if n not in self.trials or not self.trials[n].is_settled]

    def reopen(self, number: int) -> None:
        """Make a trial that had ended go on."""
        run = self.sweep.trial(number)
        run.update(status="stopped")
        self._amend(run, is_settled=False)
        self.trials[number] = read_trial(run, self.metric)

    def read_again(self, number: int) -> None:
        run = self.sweep.trial(number)
        self.trials[number], self.points[number] = read_trial(run, self.metric), run.info()["trial"]["point"]

    def values_of(self, number: int, point: Point) -> dict[str, Any]:
        """What a trial puts into the experiment. A population's member has moved on from where it was drawn."""
        own = self.sweep.trial(number).info()["trial"] if number in self.trials else {}
        if not own.get("phases"):
            return self._space.values_at(point)
        phases = [
            {"after": one["after"], "set": self._space.values_at(own["point"] | one["point"], one["point"])}
            for one in own["phases"]
        ]
        return self._space.values_at(own["point"]) | {"train.phases": [one for one in phases if one["set"]]}

    def note_time(self) -> None:
        if time.monotonic() - self._noted_at > _NOTE_TIME_EVERY_S:
            self._noted_at = time.monotonic()
            self._held_lease.confirm()
            self.sweep.update(seconds=self.seconds)

    def first_info(self, number: int, point: Point, identity: Identity, start: Start | None) -> dict[str, Any]:
        """The `run.json` with which a trial that has never run begins its folder."""
        own = {"number": number, "point": point, "parameters": masked(self._space.values_at(point))}
        self._held_lease.confirm()
        # Trackers know a trial that was invalid before by its id.
        kept = {"id": self.sweep.trial(number).info()["id"]} if number in self.trials else {}
        self.points[number] = point
        return first_info(self._experiment, identity, start) | kept | {"trial": own}

    def refuse(self, number: int, point: Point, reason: str) -> Trial:
        """Record a combination that cannot work."""
        run = self.sweep.trial(number)
        run.info_file.write(encode(self.first_info(number, point, {}, None)))
        settings = varied_settings(self._experiment, self._space.values_at(point))
        run.write_experiment(masked(settings))
        run.update(status="invalid", error=redact(reason))
        self._mirrors_of(run).finish("invalid")
        return self.close(number, is_settled=True)

    def stop_early(self, number: int) -> Trial:
        """Settle a trial that is not running, and that the scheduler will not let go on."""
        run = self.sweep.trial(number)
        if self.trials[number].status != "stopped":
            run.update_attempt(ended=scheduler_stop(self.trials[number].step), failed=False)
            run.update(status="stopped")
            self._mirrors_of(run).finish("stopped")
        return self.close(number, is_settled=True, stopped_early=True)

    def close(self, number: int, *, is_settled: bool, stopped_early: bool = False) -> Trial:
        """Take in a trial that has ended."""
        run = self.sweep.trial(number)
        self._amend(run, is_settled=is_settled, stopped_early=stopped_early)
        trial = self.trials[number] = read_trial(run, self.metric)
        if (best := self.best) and best.value is not None:
            self._write_best(best)
            if is_settled and (line := self._record.add(self._settled_count(), {f"best/{self.metric}": best.value})):
                self._mirrors.add(line)
        return trial

    def finish(self, status: Status, cause: str | Exception | None) -> None:
        error = redact(str(cause)) if status == "failed" else None
        try:
            self._held_lease.confirm()
            self._record.close()
            if status == "finished" and self.best and not self.sweep.best_file.exists():
                self._write_best(self.best)
            self.sweep.update(status=status, error=error, seconds=self.seconds)
            write_plots(self.sweep, self._space, self.metric, self.best, list(self.trials.values()), self.points)
        except LeaseError:
            self._mirrors.abandon()
            raise
        finally:
            self._mirrors.finish(status)

    def _write_best(self, best: Trial) -> None:
        run = self.sweep.trial(best.number)
        settings = yaml12.read_plain(run.experiment_text(), str(run.experiment_file))
        # Under the sweep's own name its run would become the latest, and hide the sweep from commands.
        settings["name"] = suffixed_name(self.sweep.name, "-best")
        self.sweep.best_file.write(f"# Trial {best.number} of the sweep.\n{yaml12.dump(settings)}".encode())
        self.sweep.update(best=best.number)

    def _settled_count(self) -> int:
        return sum(trial.is_settled for trial in self.trials.values())

    def _amend(self, run: RunFolder, **changes: Any) -> None:
        run.update(trial=run.info()["trial"] | changes)

    def _mirrors_of(self, run: RunFolder) -> Mirrors:
        return Mirrors(run, trackers_for(self._experiment.tracking, run), self._warn)


def goal_of(experiment: Experiment) -> Mapping[str, Any]:
    """What marks a run folder as a sweep's."""
    assert experiment.sweep
    goal = {"metric": experiment.sweep.metric, "mode": experiment.sweep.direction, "trials": trial_count(experiment)}
    return {"sweep": goal}


def has_work_left(experiment: Experiment, sweep: RunFolder) -> bool:
    """Whether a finished sweep is to go on: its limits have been raised, a trial was cut short, or a file is gone."""
    settled = {trial.number for trial in sweep_result(sweep).trials if trial.is_settled}
    has_time = sweep.info().get("seconds", 0) < _budget_s(experiment)
    has_trials_left = has_time and not settled.issuperset(range(1, trial_count(experiment) + 1))
    return has_trials_left or not sweep.best_file.exists()


def _budget_s(experiment: Experiment) -> float:
    assert experiment.sweep
    return seconds(experiment.sweep.time_budget or math.inf)


def open_sweep_state(experiment: Experiment, sweep: RunFolder, warn: Warn) -> AbstractContextManager[SweepState]:
    """Be the sweep's writer."""

    def begin(held_lease: HeldLease) -> SweepState:
        sweep.write_experiment(experiment.public())
        sweep.update(status="running", **goal_of(experiment), **provenance(experiment))
        apply_retention(sweep, experiment)
        return SweepState(experiment, sweep, held_lease, warn)

    return writing(sweep, begin, experiment.checkpoint.keep)
