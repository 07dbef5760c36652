"""Letting a trial start when the cluster has room for all its workers, which Tune cannot see."""

import pickle
from dataclasses import dataclass
from typing import Any, Literal

import ray

from raytrain.config.defaults import with_stored_defaults
from raytrain.config.plan import Plan, Start
from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.space import Point
from raytrain.config.sweep.variants import varied
from raytrain.core.errors import RaytrainError
from raytrain.core.signals import StopRequest
from raytrain.launch.cluster import Cluster
from raytrain.launch.view import View
from raytrain.models.pretrained import with_revision
from raytrain.planner.resources import Resources, most_workers
from raytrain.runs.identity import identity_of, starting_at
from raytrain.runs.start import find_start, with_settings_of_start
from raytrain.runs.sweeps.state import SweepState
from raytrain.sweep.mailbox import Ended
from raytrain.sweep.planning import TrialPlanner
from raytrain.sweep.trial import Assignment


@dataclass
class Launch:
    """One start of a trial."""

    stated: Experiment
    plan: Plan
    is_placed: bool = False
    ending: Ended | None = None


class Dispatcher:
    """Nothing is held while waiting, and a trial takes all that it needs at once, so a sweep cannot deadlock."""

    def __init__(
        self,
        experiment: Experiment,
        sweep_state: SweepState,
        planner: TrialPlanner,
        cluster: Cluster,
        mailbox: Any,
        view: View,
        stop: StopRequest,
    ) -> None:
        self._experiment = experiment
        self._state, self._planner, self._cluster, self._mailbox = sweep_state, planner, cluster, mailbox
        self._view, self._stop = view, stop
        self.running: dict[int, Launch] = {}
        self.refused: set[int] = set()
        self._planned: dict[int, Launch] = {}
        self._warnings: set[str] = set()

    def has_room(self) -> bool:
        """Whether a trial might start now. Only its plan tells for sure."""
        if len(self.running) >= self._planner.most_at_once:
            return False
        return not self.running or self._free().total("CPU") > 0

    def admit(self, number: int, point: Point) -> Literal["starts", "waits", "is over"]:
        """With `starts`, the trial's assignment lies ready for its actor."""
        if number in self._state.trials and self._state.trials[number].is_settled:
            return "is over"
        if number in self.running or not self.has_room():
            return "waits"
        try:
            launch = self._planned[number] = self._planned.get(number) or self._plan(number, point)
        except RaytrainError as error:
            self._refuse(number, point, error)
            return "is over"
        if self.running and most_workers(launch.plan, self._free()) < launch.plan.degrees.workers:
            return "waits"
        self._assign(number, point, self._planned.pop(number))
        return "starts"

    def _plan(self, number: int, point: Point) -> Launch:
        stated = with_revision(varied(self._experiment, self._state.values_of(number, point)))
        if self._has_run(number):
            run = self._state.sweep.trial(number)
            start = Start(**stored) if (stored := run.info()["start"]) else None
            stated = with_stored_defaults(stated, run.info()["identity"])
            return Launch(stated, self._planner.plan(stated, self._cluster, start, run.last_attempt()))
        stated = self._planner.with_length(with_settings_of_start(stated))
        identity = identity_of(stated, self._planner.data_of(stated).fingerprint)
        return Launch(stated, self._planner.plan(stated, self._cluster, find_start(stated, identity, fresh=True), None))

    def _refuse(self, number: int, point: Point, error: RaytrainError) -> None:
        self.refused.add(number)
        if self._has_run(number):
            self._view.warn(f"trial {number} cannot go on here, and stays as it is: {error}")
        else:
            self._view.trial_changed(self._state.refuse(number, point, str(error)))

    def _assign(self, number: int, point: Point, launch: Launch) -> None:
        plan, first_info = launch.plan, None
        if not self._has_run(number):
            identity = starting_at(identity_of(plan.experiment, plan.data.fingerprint), plan.start)
            first_info = self._state.first_info(number, point, identity, plan.start)
        for warning in set(plan.warnings) - self._warnings:
            self._view.warn(f"trial {number}: {warning}")
            self._warnings.add(warning)
        run = self._state.sweep.trial(number)
        assignment = pickle.dumps(Assignment(launch.stated, plan, run, first_info, self._cluster.connect()))
        self._stop.can_wait = True
        ray.get(self._mailbox.assign.remote(number, assignment))
        self.running[number] = launch

    def _has_run(self, number: int) -> bool:
        return number in self._state.trials and self._state.sweep.trial(number).last_attempt() is not None

    def _free(self) -> Resources:
        """A private cluster does not report what is in use, and no cluster what is about to be."""
        free = self._cluster.free()
        return free.without(launch.plan for launch in self.running.values() if free.private or not launch.is_placed)
