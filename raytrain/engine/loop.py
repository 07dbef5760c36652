"""The training loop."""

import logging
from contextlib import closing

from raytrain.config.plan import Plan
from raytrain.core.events import Send, Started
from raytrain.engine import checkpoint
from raytrain.engine.callbacks import Callbacks, user_callbacks
from raytrain.engine.checkpointing import Checkpointing
from raytrain.engine.evaluation import Evaluation
from raytrain.engine.metrics import PublishMetrics, StepMetrics
from raytrain.engine.step import compute_gradients, update_weights
from raytrain.engine.training import Training, set_up
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


def train(plan: Plan, run: RunFolder, send: Send) -> Training:
    """Train from the run's last checkpoint to the plan's last step. Every rank calls this; rank 0 uses `send`."""
    training = set_up(plan, send)
    own = user_callbacks(plan.experiment)
    checkpointing = Checkpointing(run, own)
    callbacks = Callbacks([StepMetrics(), Evaluation(), *own, PublishMetrics(), checkpointing])

    checkpoint.restore(training, run, own)
    training.send(Started(training.step))
    log.info("training from step %d to %d", training.step, plan.steps)

    steps = range(training.step + 1, plan.steps + 1)
    callbacks.on_train_start(training)
    with closing(training.loader.train(steps)) as batches:
        for step in steps:
            training.begin_step(step)
            callbacks.on_step_start(training)
            training.result = compute_gradients(training, next(batches))
            update_weights(training, training.result)
            callbacks.on_step_end(training)
    callbacks.on_train_end(training)
    return training
