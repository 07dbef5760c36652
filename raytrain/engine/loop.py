"""The training loop."""

import logging
from contextlib import closing

from raytrain.config.plan import Plan
from raytrain.core.errors import UserFunctionError
from raytrain.core.events import DriverLink, Spiked, Started
from raytrain.engine.callbacks.compilation import CompileWatch
from raytrain.engine.callbacks.early_stopping import EarlyStopping
from raytrain.engine.callbacks.evaluation import Evaluation
from raytrain.engine.callbacks.hooks import Callbacks, user_callbacks
from raytrain.engine.callbacks.profiling import Profiling
from raytrain.engine.callbacks.step_metrics import (
    PublishForDecision,
    PublishMetrics,
    PublishTime,
    StepMetrics,
    SystemMetrics,
)
from raytrain.engine.callbacks.stragglers import StragglerWatch
from raytrain.engine.checkpoints.resuming import model_to_resume, resume
from raytrain.engine.checkpoints.saving import SaveOrStop, Saver
from raytrain.engine.setup import set_up
from raytrain.engine.spike_guard import LossSpikeError
from raytrain.engine.train_state import TrainState
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


def train(plan: Plan, run: RunFolder, link: DriverLink) -> TrainState:
    """Train from the run's last checkpoint to the plan's last step, or until told to stop. Every rank calls this."""
    training, experiment = set_up(plan, link, model_to_resume(plan, run)), plan.experiment
    early_stopping = (
        [EarlyStopping(stopping, experiment.monitor, plan.first_step)]
        if (stopping := experiment.train.early_stopping)
        else []
    )
    stateful = [*early_stopping, *user_callbacks(experiment)]
    saver, compiler = Saver(training, run, stateful), CompileWatch(training, run)
    profiling = [Profiling(experiment.profile, run)] if experiment.profile else []
    stragglers = StragglerWatch()
    meters = [StepMetrics(training), stragglers, compiler, *profiling, SystemMetrics(), Evaluation()]
    publisher = PublishForDecision(training) if plan.scheduler_metric else PublishMetrics()
    callbacks = Callbacks([SaveOrStop(training, saver), *meters, *stateful, publisher, saver, PublishTime()])

    resume(training, run, stateful)
    training.link.send(Started(training.step))
    training.clock.start()
    if training.step not in plan.phase:  # the newest checkpoint was damaged, and the driver must plan for an older one
        return training
    try:
        with compiler.watching(), closing(saver), closing(stragglers):
            try:
                _take_steps(training, callbacks)
            except UserFunctionError:
                saver.save_last_whole_step(training)
                raise
    except LossSpikeError as spike:
        training.link.send(Spiked(*spike.args))
    return training


def _take_steps(training: TrainState, callbacks: Callbacks) -> None:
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
            training.result = training.stepper.compute_gradients(training.step, batch)
            training.stepper.update_weights(training.step, training.result)
            callbacks.on_step_end(training)
            training.link.advance(training.step)
    callbacks.on_train_end(training)
