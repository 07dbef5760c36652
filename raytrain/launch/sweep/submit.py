"""From an experiment with a `sweep` section to its finished trials."""

import signal
from dataclasses import replace
from importlib.util import find_spec

from raytrain.config.loader import blaming, refusal
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.sweep import OptunaSearch
from raytrain.config.sweep.variants import space_of, trial_count
from raytrain.core.errors import RaytrainError
from raytrain.core.signals import Stopped, StopRequest
from raytrain.launch.cluster import Cluster, open_cluster
from raytrain.launch.growing import with_enough_nodes
from raytrain.launch.outcomes import RunFailed
from raytrain.launch.preparation import quietly
from raytrain.launch.submit import sample_or_warning
from raytrain.launch.sweep.planning import TrialPlanner
from raytrain.launch.view import View
from raytrain.runs.catalog import create_run, find_match
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import sweep_identity
from raytrain.runs.start import pinned
from raytrain.runs.sweeps.keeping import Books, goal_of, has_work_left, keeping_books
from raytrain.runs.sweeps.trials import SweepResult, sweep_result
from raytrain.runs.trackers import check_installed


def submit_sweep(experiment: Experiment, view: View, *, fresh: bool = False) -> SweepResult:
    """Run the sweep's trials, going on from those that it has."""
    _check_installed(experiment)
    with quietly(experiment) as stop:
        planner = TrialPlanner(experiment, view)
        identity = sweep_identity(experiment, planner.fingerprint())
        has_one_start = all(parameter.path[0] != "start_from" for parameter in space_of(experiment).parameters)
        match = find_match(experiment, identity, fresh=fresh, has_one_start=has_one_start)
        experiment = pinned(experiment, match.start)
        if match.run and match.finished and not has_work_left(experiment, match.run):
            view.note(f"{match.run} has already finished. Raise its limits for more trials; --fresh runs it again.")
            sweep = match.run
        else:
            for note in match.notes:
                view.note(note)
            for caution in match.cautions:
                view.warn(caution)
            at_once = experiment.sweep.max_concurrent_trials if experiment.sweep else None
            with open_cluster(in_process=False) as cluster, with_enough_nodes(experiment, cluster, view, at_once or 1):
                sweep = match.run or create_run(experiment, match.identity, match.start, **goal_of(experiment))
                _conduct(experiment, sweep, planner, cluster, view, stop)
        result = sweep_result(sweep)
        return replace(result, sample=sample_or_warning(experiment, sweep, view))


def _conduct(
    experiment: Experiment, sweep: RunFolder, planner: TrialPlanner, cluster: Cluster, view: View, stop: StopRequest
) -> None:
    try:
        with keeping_books(experiment, sweep, view.warn) as books:
            numbers = books.unsettled(trial_count(experiment))
            view.sweep_begun(sweep, experiment, list(books.trials.values()))
            if numbers:
                cluster.connect()
                from raytrain.launch.sweep.dispatching import Dispatcher  # Ray reads its environment as it is imported

                Dispatcher(experiment, books, planner, cluster, view, stop).run(numbers)
            if not books.best:
                raise _nothing_came_of(books)
    except KeyboardInterrupt as interrupt:
        raise Stopped(getattr(interrupt, "signal", signal.SIGINT), sweep_result(sweep)) from None
    except (RaytrainError, OSError) as error:
        raise RunFailed(experiment.redact(str(error)), 1, sweep_result(sweep)) from None


def _nothing_came_of(books: Books) -> RaytrainError:
    trials = sorted(books.trials.values(), key=lambda trial: trial.number)
    if first := next((trial for trial in trials if trial.status in ("failed", "invalid")), None):
        return RaytrainError(f"No trial has a result. The first cause, in trial {first.number}:\n{first.reason}")
    mend = "Raise sweep.time_budget." if not books.has_time_left else "`raytrain trials` shows how they ended."
    return RaytrainError(f"No trial has a finite {books.metric}. {mend}")


def _check_installed(experiment: Experiment) -> None:
    assert experiment.sweep
    with blaming(experiment, "tracking"):
        check_installed(experiment.tracking)
    if isinstance(experiment.sweep.search, OptunaSearch) and not find_spec("optuna"):
        message = "optuna is not installed. Run `pip install optuna`, or use `random`."
        raise refusal(experiment, Conflict(("sweep.search.type",), message))
