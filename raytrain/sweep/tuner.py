"""Building and fitting the `tune.Tuner` that runs a sweep's trials."""

import logging
import tempfile
import uuid
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.sweep import Pbt, TuneSearcher
from raytrain.core.quiet import environment
from raytrain.core.signals import Stopped, StopRequest
from raytrain.launch.cluster import Cluster
from raytrain.launch.ray_private import tune_without_credentials
from raytrain.launch.view import View
from raytrain.runs.sweeps.state import SweepState
from raytrain.sweep.classes import new_scheduler
from raytrain.sweep.dispatching import Dispatcher
from raytrain.sweep.hooks import Failure
from raytrain.sweep.mailbox import SweepMailbox
from raytrain.sweep.own_searcher import OwnSearcher
from raytrain.sweep.planning import TrialPlanner
from raytrain.sweep.population import Population
from raytrain.sweep.progress import Progress, SweepEndedError
from raytrain.sweep.sampling import BuiltInSampler, Sampler
from raytrain.sweep.scheduling import SweepScheduler
from raytrain.sweep.searching import SweepSearcher
from raytrain.sweep.trial import SweepTrial

_TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end the trials without waiting for their checkpoints
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner even when it is to be silent
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # nothing reads Tune's own state
    "TUNE_RESULT_BUFFER_LENGTH": "1",  # a trial waits for each decision
}


def check_classes(experiment: Experiment) -> None:
    """Refuse a searcher or a scheduler that cannot be made, before anything is stored."""
    assert experiment.sweep
    new_scheduler(experiment)
    if isinstance(experiment.sweep.search, TuneSearcher):
        OwnSearcher(experiment, View().warn).check()


def run_trials(
    numbers: list[int],
    experiment: Experiment,
    sweep_state: SweepState,
    planner: TrialPlanner,
    cluster: Cluster,
    view: View,
    stop: StopRequest,
) -> None:
    """Until those with these numbers have ended, or the time is up. Raises `Stopped` if it is told to stop."""
    assert experiment.sweep
    sweep, failure = experiment.sweep, Failure()
    with ExitStack() as stack:
        node, name = ray.get_runtime_context().get_node_id(), f"raytrain-sweep-{uuid.uuid4().hex}"
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        mailbox = ray.remote(num_cpus=0, name=name, scheduling_strategy=here)(SweepMailbox).remote()
        stack.callback(ray.kill, mailbox)
        metric = sweep.metric if sweep.stops_early else None
        trainable = type("raytrain", (SweepTrial,), {"metric": metric, "mailbox": name, "node": node})

        dispatcher = Dispatcher(experiment, sweep_state, planner, cluster, mailbox, view, stop)
        is_population = isinstance(sweep.scheduler, Pbt)
        inner = (
            Population(experiment, sweep_state, dispatcher, view.note) if is_population else new_scheduler(experiment)
        )
        scheduler = SweepScheduler(sweep, inner, sweep_state, dispatcher, failure)
        is_own = isinstance(sweep.search, TuneSearcher)
        sampler: Sampler = OwnSearcher(experiment, view.warn) if is_own else BuiltInSampler(experiment)
        searcher = SweepSearcher(numbers, sweep, sampler, sweep_state, scheduler.wants_new_trial, failure)
        progress = Progress(numbers, sweep_state, dispatcher, mailbox, failure, view, stop)

        stack.enter_context(environment(_TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(planner.most_at_once + 1)}))
        stack.enter_context(tune_without_credentials())
        stack.callback(logging.getLogger("ray.tune").setLevel, logging.getLogger("ray.tune").level)
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-", dir=cluster.connect()))
        stack.callback(progress.stop_all, "The sweep was told to stop.")
        with suppress(SweepEndedError):
            _tuner(trainable, searcher, scheduler, progress, folder).fit()
    if failure.error:
        raise failure.error
    if stop.signal:
        raise Stopped(stop.signal)


def _tuner(trainable: type, searcher: Any, scheduler: Any, progress: Progress, folder: str) -> tune.Tuner:
    return tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=-1,
            reuse_actors=True,  # a new one takes seconds to import torch and MLflow
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=folder,
            callbacks=[progress],
            # With this, a trial saves before it counts as ended.
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
            verbose=0,
        ),
    )
