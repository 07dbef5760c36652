"""Starting trials in order, each when the cluster has room for all its workers."""

import signal
import threading
from collections import deque
from dataclasses import dataclass

from raytrain.config.plan import Plan, Start
from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.space import Point
from raytrain.config.sweep.variants import space_of, varied
from raytrain.core.errors import RaytrainError
from raytrain.core.signals import Stopped, StopRequest
from raytrain.core.text import listed
from raytrain.launch.cluster import Cluster
from raytrain.launch.sweep.judging import Judge
from raytrain.launch.sweep.planning import TrialPlanner
from raytrain.launch.sweep.searching import Searcher
from raytrain.launch.sweep.trial import TrialRun
from raytrain.launch.view import View
from raytrain.models.pretrained import with_revision
from raytrain.planner.resources import Resources, most_workers
from raytrain.runs.identity import identity_of, starting_at
from raytrain.runs.record import read_record
from raytrain.runs.start import find_start
from raytrain.runs.sweeps.keeping import Books
from raytrain.runs.sweeps.trials import Trial, read_trial

_LOOK_EVERY_S = 0.25


@dataclass(frozen=True)
class _Candidate:
    number: int
    point: Point
    plan: Plan


class Dispatcher:
    """Nothing is held while waiting, and a trial takes all that it needs at once, so a sweep cannot deadlock."""

    def __init__(
        self,
        experiment: Experiment,
        books: Books,
        planner: TrialPlanner,
        cluster: Cluster,
        view: View,
        stop: StopRequest,
    ) -> None:
        assert experiment.sweep
        self._experiment, self._sweep, self._space = experiment, experiment.sweep, space_of(experiment)
        self._books, self._planner, self._cluster, self._view, self._stop = books, planner, cluster, view, stop
        self._searcher, self._judge = Searcher(experiment), Judge(experiment.sweep)
        self._waiting: deque[int] = deque()
        self._running: list[TrialRun] = []
        self._next: _Candidate | None = None
        self._one_has_ended = threading.Event()
        self._cautions: set[str] = set()

    def run(self, numbers: list[int]) -> None:
        for trial in self._books.trials.values():
            if trial.is_settled and self._sweep.stops_early:
                self._judge.recall(trial.number, read_record(self._books.sweep.trial(trial.number).record_file))
        self._waiting.extend(numbers)
        reason = "The sweep was told to stop."
        try:
            while (self._waiting or self._running) and not self._is_told_to_stop():
                if not self._books.has_time_left:
                    self._view.note("sweep.time_budget is used up. Raise it to go on.")
                    reason = "The sweep's time was up."
                    break
                for trial in [] if self._start_next() else self._await_ends():
                    self._check_metric(trial)
        except Exception:
            reason = "The sweep has failed."
            raise
        finally:
            self._stop_all(reason)
        if self._stop.signal:
            raise Stopped(self._stop.signal)

    def _start_next(self) -> bool:
        """Gives whether the first in line has been dealt with."""
        if not self._waiting or len(self._running) >= self._planner.most_at_once:
            return False
        if self._next is None:
            number = self._waiting[0]
            if self._running and not self._free().total("CPU"):
                return False  # the later a searcher is asked, the more it knows
            point = self._books.points.get(number) or self._searcher.point(
                number, self._books.trials, self._books.points
            )
            try:
                self._next = _Candidate(number, point, self._plan(number, point))
            except RaytrainError as error:
                self._refuse(self._waiting.popleft(), point, error)
                return True
        if self._running and most_workers(self._next.plan, self._free()) < self._next.plan.degrees.workers:
            return False
        self._launch(self._next)
        self._waiting.popleft()
        self._next = None
        return True

    def _plan(self, number: int, point: Point) -> Plan:
        experiment = with_revision(varied(self._experiment, self._space.values_at(point)))
        if self._has_run(number):
            run = self._books.sweep.trial(number)
            start = Start(**stored) if (stored := run.info()["start"]) else None
            return self._planner.plan(experiment, self._cluster, start, run.last_attempt())
        identity = identity_of(experiment, self._planner.data_of(experiment).fingerprint)
        return self._planner.plan(experiment, self._cluster, find_start(experiment, identity, fresh=True), None)

    def _refuse(self, number: int, point: Point, error: RaytrainError) -> None:
        if self._has_run(number):
            self._view.warn(
                f"trial {number} cannot go on here, and stays as it is: {self._experiment.redact(str(error))}"
            )
        else:
            self._view.trial_changed(self._books.refuse(number, point, str(error)))

    def _launch(self, candidate: _Candidate) -> None:
        number, plan, run = candidate.number, candidate.plan, self._books.sweep.trial(candidate.number)
        if not self._has_run(number):
            identity = starting_at(identity_of(plan.experiment, plan.data.fingerprint), plan.start)
            self._books.add(number, candidate.point, identity, plan.start)
        trial = TrialRun(read_trial(run, self._books.metric), run, plan, self._books.metric, self._judge, self._view)
        for caution in set(plan.cautions) - self._cautions:
            trial.warn(caution)
            self._cautions.add(caution)

        def replan(workers: int) -> Plan:
            return self._planner.plan(plan.experiment, self._cluster, plan.start, run.last_attempt(), workers)

        self._stop.can_wait = True
        self._running.append(trial)
        trial.start(self._cluster, replan, self._one_has_ended.set)

    def _await_ends(self) -> list[Trial]:
        """Wait a moment, and take in the trials that have ended."""
        self._one_has_ended.wait(_LOOK_EVERY_S)
        self._one_has_ended.clear()
        self._books.note_time()
        ends = [trial for trial in self._running if trial.has_ended]
        for ended in ends:
            self._running.remove(ended)
            self._next = None  # the searcher knows more now
            trial = self._books.close(ended.number, is_settled=ended.is_settled, stopped_early=ended.stopped_early)
            self._view.trial_changed(trial)
            if ended.was_preempted:
                self._waiting.appendleft(ended.number)
            if not isinstance(ended.ending, RaytrainError | Stopped | None):
                raise ended.ending
        return [self._books.trials[ended.number] for ended in ends]

    def _stop_all(self, reason: str) -> None:
        if self._running and self._stop.signal:
            self._view.note("Stopping (Ctrl-C ends at once). The trials are finishing their step and saving it.")
        at_once = False
        while self._running:
            for trial in self._running:
                trial.stop(reason, at_once=at_once)
            try:
                self._await_ends()
            except Stopped:
                if at_once:
                    raise
                at_once = True

    def _check_metric(self, trial: Trial) -> None:
        """The name of a user's own metric cannot be checked before a trial has run."""
        metric = self._books.metric
        if trial.status == "finished" and not any(metric in other.metrics for other in self._books.trials.values()):
            recorded = [name for name in trial.metrics if not name.startswith("system/")]
            raise RaytrainError(
                f"sweep.metric: trial {trial.number} has not recorded `{metric}`. Use {listed(recorded)}."
            )

    def _is_told_to_stop(self) -> bool:
        if not self._stop.signal and self._books.sweep.stop_file.exists():
            self._stop.signal = signal.SIGTERM
        return self._stop.signal is not None

    def _has_run(self, number: int) -> bool:
        return number in self._books.trials and self._books.sweep.trial(number).last_attempt() is not None

    def _free(self) -> Resources:
        """A private cluster does not report what is in use, and no cluster what is about to be."""
        free = self._cluster.free()
        return free.without(trial.plan for trial in self._running if free.private or not trial.is_placed)
