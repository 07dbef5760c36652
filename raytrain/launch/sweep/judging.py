"""Which trials are stopped early."""

import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler

from raytrain.config.schema.sweep import Asha, MedianStopping, Sweep
from raytrain.runs.record import Line

_BEYOND_ANY_STEP = 10**16


# What Tune's schedulers use of its `Trial` and its controller, which cannot be made without a `Tuner`.
class _TuneTrial(NamedTuple):
    trial_id: int


class _TuneController:
    def get_live_trials(self) -> list[_TuneTrial]:
        return []  # none waits, so none is paused for it


class Judge:
    """Hears from all trials' threads."""

    def __init__(self, sweep: Sweep) -> None:
        self._metric, self._stops_early, self._scheduler = sweep.metric, sweep.stops_early, _scheduler(sweep)
        self._heard_until: dict[int, int] = {}
        self._hearing = threading.Lock()

    def lets_go_on(self, number: int, step: int, values: Line) -> bool:
        """A step that a trial takes again after a restart is not judged again."""
        if not self._stops_early or self._metric not in values:
            return True
        value, trial = values[self._metric], _TuneTrial(number)
        if value is None or not math.isfinite(value):
            return False
        with self._hearing:
            if number not in self._heard_until:
                self._scheduler.on_trial_add(_TuneController(), trial)
            elif step <= self._heard_until[number]:
                return True
            self._heard_until[number] = step
            verdict = self._scheduler.on_trial_result(_TuneController(), trial, {"step": step, "value": value})
        return verdict == TrialScheduler.CONTINUE

    def recall(self, number: int, record: Iterable[Line]) -> None:
        """Take in what a trial recorded under an earlier submit."""
        for line in record:
            self.lets_go_on(number, line["step"], line)


def _scheduler(sweep: Sweep) -> Any:
    common = {"time_attr": "step", "metric": "value", "mode": sweep.direction}
    match sweep.scheduler:
        case Asha(grace_period=grace, reduction_factor=factor):
            return ASHAScheduler(
                **common, grace_period=grace, reduction_factor=factor, max_t=_BEYOND_ANY_STEP, stop_last_trials=False
            )
        case MedianStopping(grace_period=grace, min_samples_required=samples):
            # With a hard stop it could not hear again from a trial that was killed before it had stopped.
            return MedianStoppingRule(**common, grace_period=grace, min_samples_required=samples, hard_stop=False)
    return FIFOScheduler()
