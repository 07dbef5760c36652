"""The supervisor: it restarts a run after failures, preemptions and changes of the cluster, until it ends."""

import signal
import time
from dataclasses import replace

from raytrain.config.phases import phase_after
from raytrain.config.plan import ALL_STEPS, Plan
from raytrain.config.schema.base import seconds
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import TransientError
from raytrain.core.events import (
    GENERATIONS,
    Converged,
    DriverLink,
    Event,
    Metrics,
    Placed,
    Profiled,
    Started,
    Straggling,
    Table,
    WarningEvent,
    WholeBatch,
)
from raytrain.core.signals import Stopped, StopRequest
from raytrain.core.text import counted
from raytrain.core.usercode import working_in
from raytrain.data.prepare import check_unchanged, renew
from raytrain.engine.loop import train
from raytrain.launch.cluster import Cluster
from raytrain.launch.failures import NoPlace, WorkersLost
from raytrain.launch.view import View
from raytrain.planner.planning import make_plan
from raytrain.planner.resources import Resources, most_workers
from raytrain.runs.folder import RunFolder, rollback_text, slow_worker_text
from raytrain.runs.recorder import Recorder

_LOOK_EVERY_S = 1.0
PREEMPTED = "A node is about to be preempted."
_ROOM_TO_GROW = "There is room for more workers."


class Supervisor:
    def __init__(
        self,
        stated: Experiment,
        plan: Plan,
        run: RunFolder,
        recorder: Recorder,
        cluster: Cluster,
        view: View,
        stop: StopRequest,
    ) -> None:
        """`stated` is what the plan was made from, with its `auto`s still open for another number of workers."""
        self._stated, self._plan, self._run, self._recorder = stated, plan, run, recorder
        self._cluster, self._view, self._stop = cluster, view, stop
        self._settings, self._phase = stated, range(0) if stated.train.phases else ALL_STEPS
        self._nodes: set[str] = set()
        self._pause: str | None = None
        """Why the workers have been asked to save and end."""
        self._look_at = 0.0
        self._failures = 0
        self._stragglers: set[int] = set()

    def train(self) -> None:
        while True:
            self._enter_phase()
            self._fit_to_cluster()
            renew(self._plan.experiment, self._plan.data)
            self._recorder.begin_attempt(self._plan)
            lost = self._attempt()
            if not lost and self._recorder.is_finished:
                return
            self._heed_stop()
            self._cluster.settle()
            if lost and not self._is_preempted() and not self._is_crowded_out(lost):
                self._count_failure(lost)
            if self._is_preempted() and not most_workers(self._plan, self._cluster.free()):
                raise Stopped(signal.SIGTERM, reason=PREEMPTED)
            rolled_back = rollback_text(rollback) if (rollback := self._recorder.rollback) else None
            if rolled_back:
                self._view.warn(rolled_back)
            self._recorder.end_attempt(lost or rolled_back or self._pause or "Its settings change here.")

    def _enter_phase(self) -> None:
        start = self._plan.first_step - 1
        if (
            self._stated.train.phases
            and (step := max(self._run.expected_checkpoints(), default=start)) not in self._phase
        ):
            self._settings, self._phase = phase_after(self._stated, step)
            if self._settings != self._plan.experiment:
                plan = self._plan_for(self._plan.degrees.workers, self._cluster.resources)
                self._plan = replace(plan, workers=self._plan.workers)  # a trial keeps its share of the machine

    def _attempt(self) -> WorkersLost | None:
        self._pause, plan = None, replace(self._plan, phase=self._phase, scheduler_metric=self._view.scheduler_metric)
        try:
            self._cluster.launch(train, plan, self._run, DriverLink(self._handle, self._wants_stop))
        except WorkersLost as lost:
            return lost
        finally:
            self._nodes, self._stop.can_wait = set(), False
            self._view.placed(False)
        return None

    def _is_preempted(self) -> bool:
        """A node that goes before the checkpoint is written has given fair notice all the same."""
        return self._pause == PREEMPTED

    def _is_crowded_out(self, lost: WorkersLost) -> bool:
        """Another job has taken the room first, which calls for patience and is no failure."""
        return isinstance(lost, NoPlace) and not most_workers(self._plan, self._cluster.free())

    def _count_failure(self, lost: WorkersLost) -> None:
        self._failures += 1
        allowed = self._plan.experiment.scaling.max_failures
        cause = f"{lost}\n" if "\n" in str(lost) else f"{lost} "
        if self._failures > allowed:
            error = TransientError(
                f"{cause}scaling.max_failures allows no more restarts. Submit the same file again to resume.\n"
                f"{lost.advice}".rstrip()
            )
            error.rank = lost.rank
            raise error
        self._view.warn(f"{cause}Restarting from the last checkpoint ({self._failures} of {allowed}).")

    def _fit_to_cluster(self) -> None:
        """Wait for room, and plan anew if it is for another number of workers."""
        if self._cluster.resources.private:
            return
        wait_s = seconds(self._plan.experiment.scaling.wait_for_room)
        began, has_said_so = time.monotonic(), False
        self._cluster.settle()
        while not (count := most_workers(self._plan, self._cluster.free())):
            if time.monotonic() - began > wait_s:
                raise TransientError(
                    f"The cluster has had no room for the workers for {wait_s:g} s. Submit the same file again "
                    "to resume, perhaps with fewer in scaling.num_workers, or raise scaling.wait_for_room."
                )
            if not has_said_so:
                self._view.note(f"Waiting up to {wait_s:g} s for the cluster to have room for the workers.")
                has_said_so = True
            self._heed_stop()
            time.sleep(_LOOK_EVERY_S)
        if count != self._plan.degrees.workers:
            self._view.note(f"Going on with {counted(count, 'worker')}.")
            self._plan = self._plan_for(count, self._cluster.free())
            self._view.planned(self._plan)

    def _plan_for(self, workers: int, resources: Resources) -> Plan:
        data, start, earlier = self._plan.data, self._plan.start, self._run.last_attempt()
        with working_in(self._stated.working_dir):
            return make_plan(self._settings, data, resources, start=start, workers=workers, earlier=earlier)

    def _handle(self, event: Event) -> None:
        self._recorder.handle(event)
        match event:
            case Placed(nodes):
                self._nodes = set(nodes)
                self._view.placed(True)
            case Started(step):
                check_unchanged(self._plan.experiment, self._plan.data)  # by now the workers have read it
                self._stop.can_wait = True
                self._view.started(self._run, step)
            case Metrics(step, values):
                self._view.metrics(step, values)
            case Profiled():
                self._view.profiled(self._run, event)
            case Converged(step):
                metric = self._plan.experiment.monitor.metric
                self._view.note(f"{metric} no longer improves, so the run finishes early, at step {step:,}.")
            case Table(_, name, _, rows) if name == GENERATIONS:
                self._view.generated(rows)
            case WholeBatch(size) if size * self._plan.degrees.data == self._plan.experiment.train.global_batch_size:
                self._view.note(
                    f"The model or its loss looks across samples, so each worker takes its {size:,} at once."
                )
            case Straggling(rank) if rank is not None and rank not in self._stragglers:
                self._stragglers.add(rank)
                self._view.warn(f"{slow_worker_text(self._run.info()['attempts'][-1]['slow_worker'])}.")
            case WarningEvent(text):
                self._view.warn(text)

    def _wants_stop(self) -> bool:
        is_time_to_look = time.monotonic() >= self._look_at
        if is_time_to_look or self._stop.signal:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
            self._heed_stop()
        if not self._pause:
            if self._stop.signal:
                self._pause = "Stopping (Ctrl-C ends at once)."
            elif is_time_to_look:
                self._pause = self._cluster_change()
            if self._pause:
                self._view.note(f"{self._pause} Finishing the step and saving it.")
        return self._pause is not None

    def _heed_stop(self) -> None:
        """End here if a stop has been asked for, and there is no step to save."""
        if not self._stop.signal and self._run.stop_file.exists():
            self._stop.signal = signal.SIGTERM
        if self._stop.signal and not self._stop.can_wait:
            raise Stopped(self._stop.signal, reason=self._stop.reason)

    def _cluster_change(self) -> str | None:
        if self._nodes & self._cluster.leaving():
            return PREEMPTED
        running = self._plan.degrees.workers
        may_grow = (
            self._stop.can_wait and self._plan.experiment.scaling.is_elastic and not self._cluster.resources.private
        )
        return (
            _ROOM_TO_GROW
            if may_grow and most_workers(self._plan, self._cluster.free(), running=running) > running
            else None
        )
