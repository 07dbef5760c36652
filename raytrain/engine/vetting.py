"""What only a model with its weights shows to stand against the run."""

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.core.batch import Batch
from raytrain.core.blueprint import Blueprint
from raytrain.core.errors import InputError
from raytrain.core.events import Caution
from raytrain.data.buckets import padded_to
from raytrain.engine.losses import logits_of
from raytrain.models.modes import BatchNorm, evaluation_mode

_TRIAL_LENGTH = 8


def check_trainable(module: nn.Module) -> None:
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise InputError("model: it has lazy layers. Call it once on a sample before the factory returns it.")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError("model: none of its parameters requires a gradient. Unfreeze some.")
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"model: its state `{name}` is no tensor, so a checkpoint cannot hold it. Use a buffer.")


def batch_statistics_caution(module: nn.Module, plan: Plan) -> Caution | None:
    names = [name for name, layer in module.named_modules() if isinstance(layer, BatchNorm)]
    if not names or plan.micro_batch_size == plan.experiment.train.global_batch_size:
        return None
    return Caution(
        f"`{names[0]}` normalises by the statistics of a microbatch ({plan.micro_batch_size} samples), so this "
        "model's result depends on the layout. GroupNorm and LayerNorm do not."
    )


def check_ignores_padding(blueprint: Blueprint, sample: Batch) -> None:
    """A causal language model does. Any other is tried on the start of a sample."""
    module, length = blueprint.module, min(sample.tokens() // 2, _TRIAL_LENGTH)
    if not length:
        raise InputError("performance.length_buckets: the samples are not rows of token ids. Remove it.")
    if blueprint.description.get("task") == "causal":
        return

    def logits(batch: Batch) -> Tensor:
        batch = blueprint.adapt(batch)
        return logits_of(module(*batch.args, **batch.kwargs), batch.target)

    with torch.no_grad(), evaluation_mode(module):
        plain, padded = logits(short := padded_to(sample, length)), logits(padded_to(short, 2 * length))
    padded = padded[tuple(map(slice, plain.shape))]
    if (padded - plain).norm() > 1e-4 * plain.norm() or any(isinstance(one, BatchNorm) for one in module.modules()):
        raise InputError(
            "performance.length_buckets: padding at the end changes this model's other outputs. "
            "Give it an `attention_mask` that it heeds, or remove the buckets."
        )
