"""Checks that the run's loss is the one that the model would compute itself, where it has one.

The model is never given its labels in training: its own loss is a mean over a microbatch, and depends on the layout.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.config.schema.loss import CrossEntropy
from raytrain.core.errors import InputError
from raytrain.core.text import first_line, listed
from raytrain.engine.objectives.losses import UNNAMED, LossFunction, build_loss
from raytrain.engine.objectives.scoring import Term
from raytrain.models.hugging_face_config import nested_configs
from raytrain.models.meta_device import standing_in
from raytrain.models.modes import evaluation_mode
from raytrain.tensors.batch import IGNORE, Batch, has_labels, map_tensors
from raytrain.tensors.model_spec import ModelSpec

log = logging.getLogger(__name__)

_LENGTH = 16
"""The whole model runs on the CPU here, so it gets few tokens. They show a loss's formula as well as many do."""
_TOLERANCE = 1e-5
"""Both losses come from the same logits."""


def check_model_loss(spec: ModelSpec, plan: Plan, first_batch: Callable[[], Batch]) -> None:
    module = spec.module
    if not isinstance(plan.experiment.loss, CrossEntropy):
        return
    if "labels" not in inspect.signature(module.forward).parameters or (batch := first_batch()).target is None:
        return
    device = torch.device("cpu") if spec.is_on_meta else next(module.parameters()).device
    problem_type = plan.description.get("problem_type")
    sample, balance = (
        _shortened(batch.rows(0, 1), labels_tokens=not problem_type),
        spec.mixture and spec.mixture.balance,
    )
    if balance:  # the model can compute its own only without documents
        sample = replace(sample, kwargs=sample.kwargs | {"output_router_logits": True}).to(device)
    else:
        sample = spec.adapt(sample).to(device)
    with standing_in(spec):
        output = _output_with_labels(module, sample)
    if (theirs := _loss_in(output)) is None:
        return
    loss = build_loss(plan.experiment.loss, device, problem_type)
    added = float(balance.of_layers(output["router_logits"], sample.kwargs.get("attention_mask"))) if balance else 0
    ours = [value + added for value in _our_losses(loss, output["logits"], sample.target)]
    if not any(abs(value - theirs) <= _TOLERANCE * max(abs(theirs), 1) for value in ours):
        nearest, weights = min(ours, key=lambda value: abs(value - theirs)), _loss_weights(module)
        hint = f"Switch off what it adds ({listed(weights, 'and')}), or name" if weights else "Name"
        raise InputError(
            f"loss: on the first sample the model's own loss is {theirs:.6g}, and this one is {nearest:.6g}, so "
            f"training would ignore a setting. {hint} the loss that you mean as `loss: {{type: file.py:name}}`."
        )


def _output_with_labels(module: nn.Module, sample: Batch) -> Any:
    with torch.no_grad(), evaluation_mode(module):
        module.training = True  # some add a term only in training. Their layers stay as they are, and change no state
        try:
            return module(*sample.args, **sample.kwargs, labels=sample.target)
        except Exception as error:  # if the model fails without labels too, the first step says so
            log.info("the model computes no loss of its own on the first sample: %s", first_line(error))
            return None


def _loss_in(output: Any) -> float | None:
    if not isinstance(output, Mapping) or not all(isinstance(output.get(key), Tensor) for key in ("loss", "logits")):
        return None
    return float(loss) if (loss := output["loss"].float().mean()).isfinite() else None


def _our_losses(loss: LossFunction, logits: Tensor, labels: Any) -> Iterator[float]:
    """Most causal models shift the labels that they are given, and some take them shifted."""
    pairs = [(logits, labels)]
    if has_labels(labels) and labels.ndim == 2 and labels.shape == logits.shape[:-1]:
        pairs.append((logits[:, :-1], labels[:, 1:]))
    for output, target in pairs:
        term = Term.of(loss(output, target)[UNNAMED], target)
        yield float(term.total / term.count.clamp(min=1))


def _shortened(sample: Batch, *, labels_tokens: bool) -> Batch:
    """Its last few tokens that count, and its last few labels. One with other inputs, such as images, stays whole."""
    row = (1, sample.tokens())
    if not row[1] or any(tensor.shape != row for tensor in sample.input_tensors()):
        return sample
    target, real = sample.target, sample.kwargs.get("attention_mask", torch.ones(row))
    if labels_tokens and has_labels(target) and target.ndim == 2:
        real = target != IGNORE if target.shape == row else real
        target = _up_to_last(target != IGNORE, target)
    args, kwargs = map_tensors(lambda tensor: _up_to_last(real, tensor), (sample.args, sample.kwargs))
    return replace(sample, args=args, kwargs=kwargs, target=target)


def _up_to_last(counts: Tensor, tensor: Tensor) -> Tensor:
    places = counts[0].nonzero()
    end = int(places[-1]) + 1 if len(places) else tensor.size(1)
    return tensor[:, max(end - _LENGTH, 0) : end].contiguous()


def _configs(module: nn.Module) -> list[Any]:
    config = getattr(module, "config", None)
    return list(nested_configs(config)) if hasattr(config, "sub_configs") else []


def _loss_weights(module: nn.Module) -> list[str]:
    """The settings that look like the weights of further terms."""
    settings = {key: value for part in _configs(module) for key, value in vars(part).items()}
    return [
        f"`{key}: {value}`"
        for key, value in settings.items()
        if "loss" in key and type(value) in (int, float) and value
    ]
