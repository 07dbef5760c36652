"""One optimizer step."""

from dataclasses import replace
from functools import partial

from raytrain.core.batch import Batch
from raytrain.core.devices import seed_generators
from raytrain.core.seeds import derive_seed
from raytrain.engine.training import StepResult, Training


def compute_gradients(training: Training, batch: Batch) -> StepResult:
    """The gradients are left short of `gradient_scale`, which clipping then applies in the same pass as its own."""
    plan, mesh = training.plan, training.mesh
    # Dropout follows from the step, so it needs no stored state, and nothing between the steps can disturb it.
    # Tensor-parallel ranks share the seed, and with it the masks on the activations that they all hold.
    seed_generators(derive_seed(plan.experiment.seed, training.step, mesh.data.rank, mesh.pipeline.rank), mesh.device)

    training.guard.before_forward()
    passes, padded = partial(_forward_and_backward, training), training.buckets.pad(batch)
    result = training.replay.run(passes, padded) if training.replay else passes(padded)
    return replace(result, lr=float(training.optimizer.param_groups[0]["lr"]), tokens=batch.tokens() * mesh.data.size)


def _forward_and_backward(training: Training, batch: Batch) -> StepResult:
    model, microbatches = training.parallel_model, batch.split(training.plan.micro_batch_size)
    tally = training.objective.tally(microbatches, training.loss_scale.value if training.loss_scale else 1.0)
    model.forward_backward(microbatches, tally.score)
    scale = tally.close()
    return StepResult(tally, scale, model.gradient_norm() * scale)


def update_weights(training: Training, result: StepResult) -> None:
    if training.guard.admits(training.step, result.tally.loss, result.grad_norm, training.loss_scale):
        limit = training.plan.experiment.train.max_grad_norm
        clipping = (limit / (result.grad_norm + 1e-6)).clamp(max=1) if limit else 1
        training.parallel_model.scale_gradients(result.gradient_scale * clipping)
        training.updater.step()
    training.schedule.advance()
