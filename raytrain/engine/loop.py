"""The training loop."""

import logging
from contextlib import closing

from raytrain.config.plan import Plan
from raytrain.core.batch import Batch
from raytrain.core.devices import seed_generators
from raytrain.core.events import Send, Started
from raytrain.core.seeds import derive_seed
from raytrain.engine import checkpoint
from raytrain.engine.callbacks import Callbacks, user_callbacks
from raytrain.engine.checkpointing import Checkpointing
from raytrain.engine.evaluation import Evaluation
from raytrain.engine.metrics import PublishMetrics, StepMetrics
from raytrain.engine.training import StepResult, Training, set_up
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
            training.result = take_step(training, next(batches))
            callbacks.on_step_end(training)
    callbacks.on_train_end(training)
    return training


def take_step(training: Training, batch: Batch) -> StepResult:
    plan, mesh, model = training.plan, training.mesh, training.parallel_model
    # Dropout follows from the step, so it needs no stored state, and nothing between the steps can disturb it.
    seed_generators(derive_seed(plan.experiment.seed, training.step, mesh.data.rank, mesh.pipeline.rank), mesh.device)

    training.optimizer.zero_grad()
    microbatches = batch.split(plan.micro_batch_size)
    tally = training.objective.tally(microbatches)
    model.executor.forward_backward(microbatches, tally.score)

    scale = tally.gradient_scale()
    norm = model.gradient_norm() * scale
    if limit := plan.experiment.train.max_grad_norm:
        scale = scale * (limit / (norm + 1e-6)).clamp(max=1)
    model.scale_gradients(scale)

    lr = float(training.optimizer.param_groups[0]["lr"])
    training.optimizer.step()
    training.schedule.advance()
    return StepResult(tally, norm, lr, tokens=batch.tokens() * mesh.data.size)
