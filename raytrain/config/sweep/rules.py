"""Validation rules for the `sweep` section."""

import math
from collections.abc import Iterator

from raytrain.config.problems import Problem
from raytrain.config.rules import Conflict
from raytrain.config.rules.base import Conflicts
from raytrain.config.rules.learning import may_change_in_mid_run
from raytrain.config.rules.objectives import is_recorded
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.sweep import GridSearch, OptunaSearch, Pbt, Searching, Sweep, TrialStopping, TuneSearcher
from raytrain.config.sweep.notation import POINTS
from raytrain.config.sweep.space import Space, agrees
from raytrain.config.tree import Node, dotted
from raytrain.core.text import counted, did_you_mean, listed, nearest

MOST_TRIALS = 100_000
_MOST_GUESSES = 5
_METRICS = (
    "val/loss",
    "val/perplexity",
    "val/accuracy",
    "train/loss",
    "train/grad_norm",
    "perf/tokens_per_s",
    "perf/samples_per_s",
    "perf/step_time_s",
    "perf/peak_memory_bytes",
)


def own_conflicts(sweep: Sweep, space: Space) -> Conflicts:
    if (count := sweep.num_samples * space.cell_count) > MOST_TRIALS:
        message = f"{count:,} trials are more than {MOST_TRIALS:,}. Lower this, or turn a `grid` into a `choice`."
        yield Conflict(("sweep.num_samples", "sweep.parameters"), message)
    if isinstance(sweep.search, GridSearch) and space.drawn:
        message = f"{space.drawn[0].key} is drawn, which a grid search does not do. Use `random`, or make it a grid."
        yield Conflict(("sweep.search.type",), message)
    if isinstance(sweep.search, OptunaSearch | TuneSearcher) and not space.drawn:
        message = "every parameter is a grid, so the searcher has nothing to choose. Turn a `grid` into a `choice`."
        yield Conflict(("sweep.search.type",), message)
    if sweep.times_its_trials and (sweep.max_concurrent_trials or 1) > 1:
        message = f"trials that are ranked by {sweep.metric} run one at a time. Remove this key."
        yield Conflict(("sweep.max_concurrent_trials",), message)


def point_problems(sweep: Sweep, space: Space, tree: Node) -> Iterator[Problem]:
    if not isinstance(sweep.search, Searching):
        return
    keys, written = [parameter.key for parameter in space.parameters], tree.closest(POINTS)
    points = [space.point_of(values) for values in sweep.search.points_to_evaluate]
    guesses = iter(range(_MOST_GUESSES))
    for index, (values, point) in enumerate(zip(sweep.search.points_to_evaluate, points, strict=True)):
        for key in values:
            origin, name = written.closest((index, key)).origin, dotted((*POINTS, index, key))
            if key not in point:
                guess = did_you_mean(key, keys) if next(guesses, None) is not None else ""
                yield Problem(origin, name, f"this is no parameter.{guess or ' Add it to them.'}")
            elif point[key] is None:
                yield Problem(origin, name, "this value lies outside the parameter's space. Change one of them.")
    if len(points) > sweep.num_samples and space.cell_count * len(points) <= MOST_TRIALS:
        most = max(sum(agrees(point, cell) for point in points) for cell in space.cells())
        if most > sweep.num_samples:
            message = f"{counted(most, 'starting point')} need as many samples. Raise sweep.num_samples to {most}."
            yield Problem(written.origin, dotted(POINTS), message)


def metric_conflicts(sweep: Sweep, space: Space, experiment: Experiment) -> Conflicts:
    swept = {parameter.path[0] for parameter in space.parameters}
    metric, keys = sweep.metric, ("sweep.metric", "sweep")
    is_a_term = isinstance(experiment.loss, UserCode) and metric.startswith(("train/", "val/"))
    is_a_term |= is_recorded(metric, experiment.data, experiment.loss, experiment.eval)
    if metric not in _METRICS and not (is_a_term or experiment.callbacks or swept & {"loss", "callbacks"}):
        meant = nearest(metric, _METRICS)
        yield Conflict(keys, f"no trial would record `{metric}`. Use {listed([meant] if meant else _METRICS)}.")
    elif not sweep.direction:
        yield Conflict(("sweep.mode", *keys), f"say which way {metric} is better: `min` or `max`.")

    is_validation = metric == "val/loss" or (metric.startswith("val/") and not experiment.callbacks)
    held_out = getattr(experiment.data, "val_fraction", None), getattr(experiment.data, "val_samples", None)
    names_some = any(part.val_path or part.val_split for part in getattr(experiment.data, "parts", ()))
    if is_validation and 0 in held_out and not names_some and "data" not in swept:
        key = "data.val_fraction" if held_out[0] == 0 else "data.val_samples"
        yield Conflict(keys, f"there is no validation data for {metric}. Raise {key}, or use train/loss.")
    if not sweep.stops_early:
        return
    if is_validation and not experiment.eval.every and "eval" not in swept:
        message = f"{metric} is measured only after the last step, too late to stop a trial. Set eval.every."
        yield Conflict(("sweep.scheduler",), message)
    steps = None if "train" in swept else experiment.train.max_steps
    if isinstance(sweep.scheduler, Pbt):
        yield from _population_conflicts(sweep, sweep.scheduler.perturbation_interval, space, experiment)
    if isinstance(sweep.scheduler, TrialStopping) and sweep.scheduler.grace_period >= (steps or math.inf):
        message = f"a trial has only {counted(steps or 0, 'step')}, so none could be stopped. Lower this."
        yield Conflict(("sweep.scheduler.grace_period", "sweep.scheduler"), message)


def _population_conflicts(sweep: Sweep, interval: int, space: Space, experiment: Experiment) -> Conflicts:
    keys = ("sweep.scheduler.perturbation_interval", "sweep.scheduler")
    section = "eval" if sweep.metric.startswith("val/") else "logging"
    if (every := getattr(experiment, section).every) and (every == "epoch" or interval % every):
        yield Conflict(
            keys, f"{sweep.metric} must be recorded at each comparison. Make this a multiple of {section}.every."
        )
    if interval >= (experiment.train.max_steps or math.inf):
        yield Conflict(keys, "the trials would end before their first comparison. Lower this.")
    if sweep.num_samples * space.cell_count < 2:
        yield Conflict(("sweep.num_samples", "sweep.scheduler"), "a population needs two trials or more. Raise this.")
    if not any(may_change_in_mid_run(one.key) for one in space.parameters):
        yield Conflict(("sweep.parameters",), "none can be perturbed in mid-run. Add one such as optimizer.lr.")
    if experiment.train.phases:
        yield Conflict(("train.phases",), "a population makes its own. Remove this.")
