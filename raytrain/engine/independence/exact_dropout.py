"""Setting exact dropout up for a model, if it draws anything."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from raytrain.config.plan import Plan
from raytrain.engine.independence.trial import TrialPass, TrialSamples
from raytrain.models.build import model_for
from raytrain.models.meta_device import without_weights
from raytrain.models.modes import set_training_mode
from raytrain.parallel.dropout.calibration import are_by_token, axes_of, obstacles
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.dropout.observation import Observation
from raytrain.parallel.fakes import Fakes
from raytrain.parallel.mesh import Axis
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Randomness:
    uses_generators: bool
    """Whether it draws with a function that has no stand-in. That is right if all samples share the draw."""
    draws_for_all: bool = False
    """Whether it draws any number that all samples share."""
    obstacle: str | None = None
    """Why its draws cannot follow the samples. They are then left to torch."""


def calibrate(plan: Plan, trial: TrialPass, samples: TrialSamples, world: Axis, tensor: Axis) -> Randomness:
    """Every rank calls this, and all come to the same answer."""
    experiment, spec, draws = plan.experiment, trial.spec, trial.draws
    few = _observe(plan, trial, samples.few)
    uses_generators = any(world.gather(few.uses_generators))
    # A callback may raise a probability that is 0 at first.
    may_draw = any(seen.is_live or experiment.callbacks for seen in few.draws.values())
    if not experiment.train.exact_dropout or not (any(world.gather(may_draw)) or uses_generators):
        return Randomness(uses_generators)

    twice = _observe(plan, trial, samples.groups[0]) if samples.groups else few
    checkpointed = [draws.units.get(spec.module.get_submodule(name), name) for name in spec.blocks]
    own = next(
        obstacles(few, twice, samples.few.size, checkpointed if plan.layout.activation_checkpointing != "none" else ()),
        None,
    )
    if obstacle := next(filter(None, world.gather(own)), None):
        return Randomness(uses_generators, obstacle=obstacle)
    axes = axes_of(few, twice, samples.few.size, tensor, lambda: _observe_unsplit(plan, samples.few))
    may_change = bool(experiment.callbacks) and plan.degrees.context == 1  # which refuses attention's dropout itself
    needs_rows = may_change or not are_by_token(few, twice, samples.few.size)
    draws.activate(axes, needs_rows=uses_generators or any(world.gather(needs_rows)))
    shares = any(seen.is_live and seen.shape == twice.draws[site].shape for site, seen in few.draws.items())
    return Randomness(uses_generators, uses_generators or any(world.gather(shares)))


def _observe(plan: Plan, trial: TrialPass, batch: Batch) -> Observation:
    with trial.draws.observing() as observation:
        trial.run(batch)
        if plan.data.val_samples:
            trial.run(batch, training=False)
    return observation


def _observe_unsplit(plan: Plan, batch: Batch) -> Observation:
    """On tensors without values, unless the model or the loss needs them."""

    def observe(spec: ModelSpec) -> Observation:
        set_training_mode(spec)
        return _observe(plan, TrialPass.of_plain_model(plan, spec, Draws(spec, _CPU), _CPU), batch)

    with suppress(Exception):  # a fault of the model's own shows again below
        with without_weights():
            outline = model_for(plan.experiment, plan.data)
        fakes = Fakes(_CPU)
        twin = replace(outline, module=fakes.twin_of(outline.module))
        with fakes.running():
            return observe(twin)
    spec = model_for(plan.experiment, plan.data)
    spec.whole(_CPU, compact=True)
    return observe(spec)
