"""Making the Tune searcher or scheduler that a sweep names."""

import inspect
import math
from typing import Any

from ray.tune import schedulers
from ray.tune.search import Searcher

from raytrain.config.loader import blaming, refusal
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.sweep import Asha, MedianStopping, NoScheduler, Pbt
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.text import first_line

_BEYOND_ANY_STEP = 10**16
_CLOCKS = ("step", "training_iteration")
"""What a trial's record tells, so that a later submit can tell it to the scheduler again."""
_CHANGE_THEIR_TRIALS = (
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.ResourceChangingScheduler,
)


def new_scheduler(experiment: Experiment) -> schedulers.TrialScheduler:
    assert experiment.sweep
    sweep = experiment.sweep
    common: dict[str, Any] = {"time_attr": "step", "metric": sweep.metric, "mode": sweep.direction}
    match sweep.scheduler:
        case NoScheduler() | Pbt():  # a population's scheduler needs the sweep's state
            return schedulers.FIFOScheduler()
        case Asha(grace_period=grace, reduction_factor=factor):
            return schedulers.ASHAScheduler(
                **common, grace_period=grace, reduction_factor=factor, max_t=_BEYOND_ANY_STEP, stop_last_trials=False
            )
        case MedianStopping(grace_period=grace, min_samples_required=samples):
            # It pauses no trial for others, and can hear again from one that was killed before it had stopped.
            common |= {"min_time_slice": math.inf, "hard_stop": False}
            return schedulers.MedianStoppingRule(**common, grace_period=grace, min_samples_required=samples)
    if sweep.scheduler.args.get("time_attr", "step") not in _CLOCKS:
        message = (
            "a sweep counts `step`, the optimizer step, or `training_iteration`, the evaluations. Use one of them."
        )
        raise refusal(experiment, Conflict(("sweep.scheduler.args.time_attr",), message))
    return _made(experiment, "sweep.scheduler", sweep.scheduler, schedulers.TrialScheduler)


def new_searcher(experiment: Experiment, space: dict[str, Any]) -> Searcher:
    assert experiment.sweep and isinstance(experiment.sweep.search, UserCode)
    return _made(experiment, "sweep.search", experiment.sweep.search, Searcher, space)


def _made(experiment: Experiment, key: str, section: UserCode, base: type, *space: dict[str, Any]) -> Any:
    """It learns the sweep's metric, mode and space as it would from a `Tuner`."""
    assert experiment.sweep
    goal = {"metric": experiment.sweep.metric, "mode": experiment.sweep.direction}
    for name in (name for name, value in goal.items() if section.args.get(name, value) != value):
        raise refusal(experiment, Conflict((f"{key}.args.{name}",), f"sweep.{name} decides this. Remove it here."))
    args = {name: value for name, value in section.args.items() if name not in goal}
    with usercode.working_in(experiment.working_dir), blaming(experiment, f"{key}.type"):
        factory = usercode.resolve(section.type)
        if isinstance(factory, type):
            _check_class(factory, section.type, base)
        if "time_attr" in inspect.signature(factory).parameters:
            args.setdefault("time_attr", "step")
        if mismatch := usercode.signature_mismatch(factory, **args):
            raise refusal(experiment, Conflict((f"{key}.args", key), f"{section.type} rejects these: {mismatch}."))
        try:
            made = factory(**args)
            _check_class(type(made), section.type, base)
            made.set_search_properties(*goal.values(), *space)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{section.type} cannot be made for this sweep: {first_line(error)}") from None
    return made


def _check_class(found: type, reference: str, base: type) -> None:
    if not issubclass(found, base):
        raise InputError(f"{reference} is no {base.__module__}.{base.__name__}. Name one, or a built-in type.")
    if issubclass(found, _CHANGE_THEIR_TRIALS):
        raise InputError(
            f"{reference} changes a trial's values or resources as it runs, and a sweep's trials keep theirs. "
            "Use `type: pbt`, or give `raytrain.trainable` to a Tuner of your own."
        )
