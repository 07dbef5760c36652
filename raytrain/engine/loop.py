"""The training loop."""

import logging
from contextlib import closing

from raytrain.config.plan import Plan
from raytrain.core.events import Converged, Link, Started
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
    training = set_up(plan, link)
    patience, compiler = Patience(plan), CompileWatch(training, run)
    own = [*[patience] * bool(plan.experiment.train.early_stopping), *user_callbacks(plan.experiment)]
    saver = Saver(training, run, own)
    profiling = [Profiling(plan.experiment.profile, run)] if plan.experiment.profile else []
    measures = [StepMetrics(training), compiler, *profiling, SystemMetrics(), Evaluation()]
    publisher = PublishForVerdict(training) if plan.judged_by else PublishMetrics()
    callbacks = Callbacks([SaveOrStop(training, saver), *measures, *own, publisher, saver, PublishTime()])

    resume(training, run, own)
    training.link.send(Started(training.step))
    training.clock.start()
    log.info("training from step %d to %d", training.step, plan.steps)

    steps = range(training.step + 1, (training.step if patience.is_used_up else plan.steps) + 1)
    callbacks.on_train_start(training)
    with compiler.watching(), closing(saver), closing(training.loader.train(steps)) as batches:
        for step in steps:
            training.begin_step(step)
            callbacks.on_step_start(training)
            with training.clock.during("data"):
                batch = next(batches)
            training.result = compute_gradients(training, batch)
            update_weights(training, training.result)
            callbacks.on_step_end(training)
            link.advance(step)
            if patience.is_used_up:
                break
            if training.stops:
                log.info("stopping after step %d, as asked", step)
                return training
    callbacks.on_train_end(training)
    if training.step < plan.steps:
        training.link.send(Converged(training.step))
    return training
