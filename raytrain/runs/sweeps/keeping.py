"""The driver's side of a sweep's folder."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from raytrain.config import yaml12
from raytrain.config.plan import Start
from raytrain.config.schema.base import seconds
from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.space import Point
from raytrain.config.sweep.variants import space_of, trial_count, varied_settings
from raytrain.core.secrets import masked
from raytrain.runs.catalog import first_info, provenance
from raytrain.runs.claim import ClaimError, Tenure
from raytrain.runs.documents import encode
from raytrain.runs.folder import RunFolder, Status
from raytrain.runs.identity import Identity
from raytrain.runs.record import RecordWriter
from raytrain.runs.sweeps.plots import write_plots
from raytrain.runs.sweeps.trials import Trial, best_of, read_trial, sweep_result
from raytrain.runs.trackers import trackers_for
from raytrain.runs.trackers.mirror import Mirrors

Warn = Callable[[str], None]
_NOTE_TIME_EVERY_S = 5.0


class Books:
    """What is known of the trials, kept in step with the folder. One thread writes them."""

    def __init__(self, experiment: Experiment, sweep: RunFolder, tenure: Tenure, warn: Warn) -> None:
        assert experiment.sweep and experiment.sweep.direction
        self.sweep, self.metric, self.mode = sweep, experiment.sweep.metric, experiment.sweep.direction
        self._experiment, self._space, self._tenure = experiment, space_of(experiment), tenure
        self._warn: Warn = lambda text: warn(experiment.redact(text))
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

    def note_time(self) -> None:
        if time.monotonic() - self._noted_at > _NOTE_TIME_EVERY_S:
            self._noted_at = time.monotonic()
            self._tenure.confirm()
            self.sweep.update(seconds=self.seconds)

    def add(self, number: int, point: Point, identity: Identity, start: Start | None) -> RunFolder:
        """Begin the folder of a trial that has never run."""
        run, values = self.sweep.trial(number), masked(self._space.values_at(point))
        own = {"number": number, "point": point, "parameters": values}
        self._tenure.confirm()
        kept = {key: run.info()[key] for key in ("id",) if number in self.trials}  # trackers know it by that
        run.info_file.write(encode(first_info(self._experiment, identity, start) | kept | {"trial": own}))
        self.points[number] = point
        return run

    def refuse(self, number: int, point: Point, reason: str) -> Trial:
        """Record a combination that cannot work."""
        run = self.add(number, point, {}, None)
        settings = varied_settings(self._experiment, self._space.values_at(point))
        run.experiment_file.write(yaml12.dump(masked(settings)).encode())
        run.update(status="invalid", error=self._experiment.redact(reason))
        self._mirrors_of(run).finish("invalid")
        return self.close(number, is_settled=True)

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

    def finish(self, status: Status, error: str | None = None) -> None:
        try:
            self._tenure.confirm()
            self._record.close()
            self.sweep.update(status=status, error=error and self._experiment.redact(error), seconds=self.seconds)
            write_plots(self.sweep, self._space, self.metric, self.best, list(self.trials.values()), self.points)
        except ClaimError:
            self._mirrors.abandon()
            raise
        finally:
            self._mirrors.finish(status)

    def _write_best(self, best: Trial) -> None:
        stored = self.sweep.trial(best.number).experiment_file
        settings = yaml12.read_plain(stored.read().decode(), str(stored))
        # Under the sweep's own name its run would become the latest, and hide the sweep from commands.
        settings["name"] = f"{self.sweep.name[:95]}-best"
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
    """Whether a finished sweep is to go on: its limits have been raised, or a trial was cut short."""
    settled = {trial.number for trial in sweep_result(sweep).trials if trial.is_settled}
    has_time = sweep.info().get("seconds", 0) < _budget_s(experiment)
    return has_time and not settled.issuperset(range(1, trial_count(experiment) + 1))


def _budget_s(experiment: Experiment) -> float:
    assert experiment.sweep
    return seconds(experiment.sweep.time_budget or math.inf)


@contextmanager
def keeping_books(experiment: Experiment, sweep: RunFolder, warn: Warn) -> Iterator[Books]:
    """Claim the sweep for the length of the block, and give it the status that the block's end calls for."""
    with sweep.claim.held(str(sweep)) as tenure:
        sweep.stop_file.remove()
        sweep.experiment_file.write(yaml12.dump(experiment.public()).encode())
        sweep.update(status="running", **goal_of(experiment), **provenance(experiment))
        books = Books(experiment, sweep, tenure, warn)
        try:
            yield books
        except Exception as error:
            with suppress(OSError):  # the disk may be full
                books.finish("failed", str(error))
            raise
        except BaseException:
            books.finish("stopped")
            raise
        else:
            books.finish("finished")
        finally:
            with suppress(OSError):
                sweep.stop_file.remove()
