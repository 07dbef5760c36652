"""A few steps of training that keep what `raytrain verify` compares."""

from contextlib import closing

from raytrain.config.plan import Plan
from raytrain.core.events import DriverLink, Metrics
from raytrain.engine.callbacks.compilation import compiler_settings
from raytrain.engine.checkpoints.tensor_files import write_tensors
from raytrain.engine.setup import set_up
from raytrain.models.build import model_for
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location


def first_gradients(run: RunFolder) -> Location:
    return run.location / "gradients"


def last_weights(run: RunFolder) -> Location:
    return run.location / "weights"


def probe(plan: Plan, run: RunFolder, link: DriverLink, *, steps: int) -> None:
    training, numbers = set_up(plan, link, model_for(plan.experiment, plan.data)), range(1, steps + 1)
    model = training.parallel_model
    with compiler_settings(), closing(training.loader.train(numbers)) as batches:
        for step, batch in zip(numbers, batches, strict=True):
            training.begin_step(step)
            result = training.stepper.compute_gradients(step, batch)
            if step == 1:
                gradients = {name: g.holding(g.tensor * result.gradient_scale) for name, g in model.gradients().items()}
                write_tensors(first_gradients(run), gradients, training.mesh.world)
            training.stepper.update_weights(step, result)
            training.link.send(Metrics(step, result.metrics()))
            link.advance(step)
    weights = {name: chunk for name, chunk in model.state().items() if name in model.weights}
    write_tensors(last_weights(run), weights, training.mesh.world)
