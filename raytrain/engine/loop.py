"""The training loop."""

import logging
from contextlib import closing

from raytrain.config.plan import Plan
from raytrain.core.events import Link, Started
from raytrain.engine.callbacks import Callbacks, user_callbacks
from raytrain.engine.checkpoints.resuming import resume
from raytrain.engine.checkpoints.saving import SaveOrStop, Saver
from raytrain.engine.compilation import CompileWatch
from raytrain.engine.evaluation import Evaluation
from raytrain.engine.metrics import PublishForVerdict, PublishMetrics, PublishTime, StepMetrics, SystemMetrics
from raytrain.engine.patience import Patience
from raytrain.engine.profiling import Profiling
from raytrain.engine.step import compute_gradients, update_weights
from raytrain.engine.training import Training, set_up
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


def train(plan: Plan, run: RunFolder, link: Link) -> Training:
    """Train from the run's last checkpoint to the plan's last step, or until told to stop. Every rank calls this."""
    training, experiment = set_up(plan, link), plan.experiment
    patience = [Patience(stopping, plan.first_step)] if (stopping := experiment.train.early_stopping) else []
    stateful = [*patience, *user_callbacks(experiment)]
    saver, compiler = Saver(training, run, stateful), CompileWatch(training, run)
    profiling = [Profiling(experiment.profile, run)] if experiment.profile else []
    measures = [StepMetrics(training), compiler, *profiling, SystemMetrics(), Evaluation()]
    publisher = PublishForVerdict(training) if plan.judged_by else PublishMetrics()
    callbacks = Callbacks([SaveOrStop(training, saver), *measures, *stateful, publisher, saver, PublishTime()])

    resume(training, run, stateful)
    training.link.send(Started(training.step))
    training.clock.start()
    with compiler.watching(), closing(saver):
        _take_steps(training, callbacks)
    return training


def _take_steps(training: Training, callbacks: Callbacks) -> None:
    log.info("training from step %d to %d", training.step, training.last_step)
    callbacks.on_train_start(training)
    with closing(training.loader.train(range(training.step + 1, training.last_step + 1))) as batches:
        while training.step < training.last_step:
            if training.stops:
                log.info("stopping after step %d, as asked", training.step)
                return
            training.begin_step(training.step + 1)
            callbacks.on_step_start(training)
            with training.clock.during("data"):
                batch = next(batches)
            training.result = compute_gradients(training, batch)
            update_weights(training, training.result)
            callbacks.on_step_end(training)
            training.link.advance(training.step)
    callbacks.on_train_end(training)
