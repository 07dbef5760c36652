"""One trial under way: an ordinary run, seen through by a thread of the driver."""

import signal
import threading
from collections.abc import Callable
from dataclasses import replace

from raytrain.config.plan import Plan
from raytrain.core.errors import Mishap, RaytrainError
from raytrain.core.signals import Stopped, StopRequest
from raytrain.launch.cluster import Cluster
from raytrain.launch.supervisor import PREEMPTED, Replan, Supervisor
from raytrain.launch.sweep.judging import Judge
from raytrain.launch.view import View
from raytrain.runs.folder import RunFolder
from raytrain.runs.record import read_record
from raytrain.runs.recorder import recording
from raytrain.runs.sweeps.trials import Trial


class TrialRun(View):
    """As its supervisor's view, it hands what it sees to the judge and to the sweep's view."""

    def __init__(self, trial: Trial, run: RunFolder, plan: Plan, metric: str, judge: Judge, view: View) -> None:
        self.number, self.plan = trial.number, plan
        self.ending: BaseException | None = None
        """What it has ended with, if not with its last step."""
        self.has_ended = False
        self._trial = replace(trial, status="running", reason=None, max_steps=plan.steps)
        self._run, self._metric, self._judge, self._view = run, metric, judge, view
        self._stop, self._is_outdone = StopRequest(), False
        self._supervisor: Supervisor | None = None

    @property
    def is_placed(self) -> bool:
        return bool(self._supervisor and self._supervisor.is_placed)

    @property
    def stopped_early(self) -> bool:
        return self._is_outdone and isinstance(self.ending, Stopped)

    @property
    def is_settled(self) -> bool:
        is_own_fault = isinstance(self.ending, RaytrainError) and not isinstance(self.ending, Mishap)
        return self.ending is None or is_own_fault or self.stopped_early

    @property
    def was_preempted(self) -> bool:
        return isinstance(self.ending, Stopped) and self.ending.reason == PREEMPTED

    def start(self, cluster: Cluster, replan: Replan, on_end: Callable[[], None]) -> None:
        is_recording = threading.Event()

        def see_through() -> None:
            try:
                with recording(self.plan, self._run, self.warn) as recorder:
                    is_recording.set()
                    self._supervisor = Supervisor(self.plan, replan, self._run, recorder, cluster, self, self._stop)
                    self._supervisor.train()
            except BaseException as ending:
                self.ending = ending
            self.has_ended = True
            is_recording.set()
            on_end()

        self._view.trial_changed(self._trial)
        threading.Thread(target=see_through, name=f"trial-{self.number}", daemon=True).start()
        is_recording.wait()  # trackers look at the current folder, which planning the next trial changes

    def stop(self, reason: str, *, at_once: bool = False) -> None:
        if not self._stop.signal:
            self._stop.reason, self._stop.signal = reason, signal.SIGTERM
        self._stop.can_wait &= not at_once

    def note(self, text: str) -> None:
        if not self._stop.signal:
            self._view.note(f"trial {self.number}: {text}")

    def warn(self, text: str) -> None:
        self._view.warn(f"trial {self.number}: {text}")

    def planned(self, plan: Plan) -> None:
        self.plan = plan

    def started(self, run: RunFolder, step: int) -> None:
        self._judge.recall(self.number, read_record(run.record_file))

    def metrics(self, step: int, values: dict[str, float]) -> None:
        latest = self._trial.metrics | values
        self._trial = replace(self._trial, step=step, metrics=latest, value=latest.get(self._metric))
        self._view.trial_reported(self._trial, values)
        if not self._is_outdone and not self._judge.lets_go_on(self.number, step, values) and step < self.plan.steps:
            self._is_outdone = True
            self.stop(f"The scheduler stopped it at step {step:,}.")
