"""The trial scheduler that Tune gets: the sweep's own, told of earlier submits, and heeding the cluster's room."""

import math
from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import TrialScheduler

from raytrain.config.schema.sweep import Pbt, Sweep, TuneScheduler
from raytrain.launch.ray_private import set_trial_status
from raytrain.runs.record import read_record
from raytrain.runs.sweeps.state import SweepState
from raytrain.sweep.dispatching import Dispatcher
from raytrain.sweep.hooks import Failure, Unstored, calling
from raytrain.sweep.trainable import Report
from raytrain.sweep.trial import WAS_PREEMPTED


class SweepScheduler(Unstored, TrialScheduler):
    """Tune starts every trial that is pending. So each is added as paused, and chosen when there is room for it."""

    def __init__(
        self, sweep: Sweep, scheduler: TrialScheduler, sweep_state: SweepState, dispatcher: Dispatcher, failure: Failure
    ) -> None:
        super().__init__()
        self._sweep, self._scheduler = sweep, scheduler
        self._state, self._dispatcher, self._failure = sweep_state, dispatcher, failure
        self._is_built_in = not isinstance(sweep.scheduler, TuneScheduler | Pbt)
        self._is_population = isinstance(sweep.scheduler, Pbt)
        self._line: list[TuneTrial] = []
        """Those that wait only for room, and not for the scheduler."""
        self._heard: dict[TuneTrial, tuple[int, int]] = {}
        """How many results the scheduler has had of a trial, and the last one's step."""
        self._has_replayed = False

    def wants_new_trial(self) -> bool:
        """The later a searcher is asked, the more it knows. But HyperBand pauses a trial only for another."""
        if self._is_built_in:
            return not self._line and self._dispatcher.has_room()
        return all(_number(trial) in self._state.trials for trial in self._line)

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self._call(self._scheduler.on_trial_add, tune_controller, trial)
        trial.init_local_path()  # Tune's results ask for it, also of a trial that never starts
        trial.set_status(TuneTrial.PAUSED)
        self._line.append(trial)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Report) -> str:
        if WAS_PREEMPTED in result:
            self._line.insert(0, trial)
            return self.PAUSE
        if not self._has_value(result):
            return self.STOP
        if not self._note(trial, result):
            return self.CONTINUE
        decision = self._call(self._scheduler.on_trial_result, tune_controller, trial, result) or self.NOOP
        return self.STOP if decision == self.PAUSE and self._is_built_in else decision

    def on_trial_complete(self, tune_controller: Any, trial: TuneTrial, result: Report) -> None:
        if self._has_value(result) and self._note(trial, result):
            self._call(self._scheduler.on_trial_complete, tune_controller, trial, result)
        else:
            self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Any, trial: TuneTrial) -> None:
        self._leave_line(trial)
        self._call(self._scheduler.on_trial_remove, tune_controller, trial)

    def on_trial_error(self, tune_controller: Any, trial: TuneTrial) -> None:
        """The sweep ends with it."""

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        with self._failure.catching():
            if not self._has_replayed:
                self._has_replayed = True
                self._replay(tune_controller)
                return None  # the callback must first take in what that has ended
            trial = self._line[0] if self._line else self._call(self._scheduler.choose_trial_to_run, tune_controller)
            if self._failure.error:
                return None
            if trial and trial.status == TuneTrial.PAUSED:
                return self._admit(tune_controller, trial)
            # A scheduler that offers none now will never let the rest go on. A population has just been compared.
            if not trial and not self._dispatcher.running and not self._is_population:
                for left in sorted(tune_controller.get_live_trials(), key=_number)[-1:]:
                    tune_controller.stop_trial(left)
        return None

    def debug_string(self) -> str:
        return self._scheduler.debug_string()

    def _admit(self, tune_controller: Any, trial: TuneTrial) -> TuneTrial | None:
        match self._dispatcher.admit(_number(trial), trial.config["point"]):
            case "starts":
                self._leave_line(trial)
                return trial
            case "is over":
                tune_controller.stop_trial(trial)
        return None

    def _replay(self, tune_controller: Any) -> None:
        """Tell the scheduler what the stored trials have recorded, step by step, as if all had run side by side."""
        stored = [trial for trial in self._line if _number(trial) in self._state.trials and self._sweep.stops_early]
        if self._is_population:  # it reads the folders itself
            self._line = [trial for trial in self._line if trial not in stored]
        history = [
            (report, trial) for trial in stored if trial in self._line for report in self._reports(_number(trial))
        ]
        for report, trial in sorted(history, key=lambda one: (one[0]["step"], _number(one[1]))):
            if trial.is_finished():
                continue
            set_trial_status(tune_controller, trial, TuneTrial.RUNNING)
            decision = self.on_trial_result(tune_controller, trial, report)
            set_trial_status(tune_controller, trial, TuneTrial.PAUSED)
            self._leave_line(trial)
            # Trials may have come in another order. The built-in schedulers can bear to be overruled by what happened.
            went_on = report["step"] < self._state.trials[_number(trial)].step
            if decision == self.STOP and not (went_on and self._is_built_in):
                tune_controller.stop_trial(trial)
            elif decision != self.PAUSE:
                self._line.append(trial)
        for trial in stored:
            if self._state.trials[_number(trial)].is_settled:
                tune_controller.stop_trial(trial)
        self._line.sort(key=_number)

    def _reports(self, number: int) -> list[Report]:
        """A trial that goes on takes the steps after its checkpoint again, and reports its last one as it ends."""
        run, trial = self._state.sweep.trial(number), self._state.trials[number]
        last = trial.step if trial.is_settled else min(run.info().get("checkpoint") or 0, (trial.max_steps or 1) - 1)
        return [line for line in read_record(run.record_file) if self._sweep.metric in line and line["step"] <= last]

    def _has_value(self, result: Report) -> bool:
        value = result.get(self._sweep.metric)
        return value is not None and math.isfinite(value)

    def _note(self, trial: TuneTrial, result: Report) -> bool:
        """Gives whether the result is new. Tune's own count of them would begin again with each submit."""
        count, step = self._heard.get(trial, (0, -1))
        if result["step"] <= step:
            return False
        self._heard[trial] = count + 1, result["step"]
        result["training_iteration"] = count + 1
        return True

    def _leave_line(self, trial: TuneTrial) -> None:
        if trial in self._line:
            self._line.remove(trial)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with self._failure.catching(), calling("sweep.scheduler"):
            return method(*arguments)
        return None


def _number(trial: TuneTrial) -> int:
    return int(trial.config["number"])
