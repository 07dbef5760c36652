"""Keeping the promise for a model that draws random numbers or looks across samples, or refusing its layout."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from torch import nn

from raytrain.config.plan import Plan
from raytrain.config.schema.base import UserCode
from raytrain.config.whole_batch import (
    COUNTING_MODEL,
    MIXING_LOSS,
    MIXING_MODEL,
    BatchNeed,
    batch_norm_need,
    randomness_need,
)
from raytrain.data.samples import SampleSource
from raytrain.engine.independence.exact_dropout import calibrate
from raytrain.engine.independence.mixing import Mixing, find_mixing
from raytrain.engine.independence.trial import TrialPass, TrialSamples
from raytrain.parallel.model import ParallelModel

_NEEDS = {
    Mixing.CALLS: [COUNTING_MODEL],
    Mixing.LOSS: [MIXING_LOSS],
    Mixing.CALLS_AND_LOSS: [COUNTING_MODEL, MIXING_LOSS],
    Mixing.MODEL: [MIXING_MODEL],
}


def whole_batch_needs(plan: Plan, model: ParallelModel, source: SampleSource) -> list[BatchNeed]:
    """Set exact dropout up, and give what of the model and the loss needs the whole global batch.

    Only the workers can tell: the driver has no weights, and may have no GPU.
    """
    train, spec, mesh = plan.experiment.train, model.spec, model.mesh
    needs = batch_norm_need(plan.experiment, spec.batch_norms)
    is_known = spec.keeps_samples_apart and spec.draws_only_in_dropout and not plan.experiment.reads_logits
    has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for layer in spec.module.modules())
    calibrates = train.exact_dropout and (has_dropout or not is_known)
    if calibrates or (train.batch_statistics == "global" and not is_known):
        trial = TrialPass(plan, spec, model.draws, model.forward, mesh.device)
        needs += _needs_found(plan, model, trial, TrialSamples.of(plan, source, trial), is_known)
    if not model.draws.is_active:
        model.draws.release()
    return needs


def meeting(needs: Sequence[BatchNeed], plan: Plan) -> Plan:
    """The plan with one microbatch for each worker, if their size was left open. Raises if that is not enough."""
    experiment, layout = plan.experiment, plan.layout
    if needs and experiment.parallel.micro_batch_size == "auto" and not plan.pipeline:
        layout = replace(layout, micro_batch_size=experiment.train.global_batch_size // layout.degrees.data)
    for need in needs:
        need.check(layout, experiment.train.global_batch_size)
    return replace(plan, layout=layout)


def _needs_found(
    plan: Plan, model: ParallelModel, trial: TrialPass, samples: TrialSamples, is_known: bool
) -> list[BatchNeed]:
    train, mesh = plan.experiment.train, model.mesh
    randomness = calibrate(plan, trial, samples, mesh.world, mesh.tensor)
    if randomness.obstacle:
        return [randomness_need(randomness.obstacle)]
    if is_known or (plan.degrees.workers == 1 and plan.microbatches == 1):
        return []

    runs_own_code = isinstance(plan.experiment.model, UserCode) or plan.experiment.reads_logits
    find = partial(find_mixing, trial, samples, model, draws_for_all=runs_own_code and randomness.draws_for_all)
    with nullcontext() if model.draws.is_active else model.draws.observing():
        found = find()
    if found and model.draws.is_active:
        with model.draws.observing():
            if find() < found:
                return [randomness_need("its draws do not follow the samples, as in a flattened batch or a mixup.")]
    if found == Mixing.MODEL and randomness.uses_generators:
        # Whether it mixes samples as well cannot be told.
        reason = "it mixes samples, or draws for each with a function that raytrain cannot key by sample."
        return [randomness_need(reason)] if train.exact_dropout else []
    if not found or train.batch_statistics == "microbatch":
        return []
    return _NEEDS[found]
