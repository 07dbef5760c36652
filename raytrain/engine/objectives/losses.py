"""Loss functions. Each gives unreduced values by name; averaging them is the objective's job."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.schema.base import UserCode
from raytrain.config.schema.loss import Loss
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.tensors.batch import IGNORE, map_tensors

Terms = dict[str, Tensor]
LossFunction = Callable[[Any, Any], Terms]
UNNAMED = "loss"


def cross_entropy(output: Any, target: Any) -> Terms:
    logits = logits_of(output, target)
    if logits.shape[-1:] == (1,) and target.is_floating_point() and logits.numel() == target.numel() == len(target):
        raise InputError(
            "loss: cross_entropy is always 0 for a model with one output. For regression, name another loss, "
            "such as `loss: {type: torch.nn:MSELoss, args: {reduction: none}}`."
        )
    if logits.shape[:-1] == target.shape:
        logits, target = logits.flatten(0, -2), target.flatten()
    labels = target.float() if target.is_floating_point() else target.long()
    return {UNNAMED: F.cross_entropy(logits.float(), labels, ignore_index=IGNORE, reduction="none")}


def _for_each_output(function: Callable[..., Tensor], output: Any, target: Any) -> Terms:
    logits = logits_of(output, target)
    if logits.numel() != target.numel():
        raise InputError(
            f"loss: the model has {logits[0].numel()} outputs, and a sample {target[0].numel()} labels. "
            "Its `problem_type` needs one for each: set num_labels in model.config, or change the labels."
        )
    return {UNNAMED: function(logits.float().view(target.shape), target.float(), reduction="none")}


LOSS_OF_PROBLEM_TYPE: dict[str | None, LossFunction] = {
    "regression": partial(_for_each_output, F.mse_loss),
    "multi_label_classification": partial(_for_each_output, F.binary_cross_entropy_with_logits),
}
"""What takes the place of cross-entropy for a `transformers` classifier."""


def build_loss(config: Loss | UserCode, device: torch.device, problem_type: str | None = None) -> LossFunction:
    if isinstance(config, UserCode):
        return _user_loss(config, device)
    return LOSS_OF_PROBLEM_TYPE.get(problem_type, cross_entropy)


def logits_of(output: Any, target: Any) -> Tensor:
    """A model without a head has its last hidden states in their place."""
    logits = (
        output.get("logits", output.get("last_hidden_state"))
        if isinstance(output, Mapping)
        else getattr(output, "logits", output)
    )
    if not isinstance(logits, Tensor) or not isinstance(target, Tensor):
        raise InputError(
            "loss: cross_entropy needs a tensor of logits from the model, and one of labels from the data. "
            "For another task, name your own loss as `loss: {type: file.py:name}`."
        )
    return logits


def _user_loss(config: UserCode, device: torch.device) -> LossFunction:
    """`type` names the loss itself, with `args` after `(output, target)`, or else a class or factory that makes it."""
    named = usercode.resolve(config.type)
    is_loss = not inspect.isclass(named) and usercode.takes_inputs(named, config.args, count=2)
    function = partial(named, **config.args) if is_loss else usercode.call(config.type, config.args)
    if not callable(function):
        raise InputError(f"{config.type} must take `(output, target)`, or return a function that does.")
    if isinstance(function, nn.Module):
        if any(weight.requires_grad for weight in function.parameters()):
            raise InputError(f"{config.type} has parameters, which would not be trained. Move them into the model.")
        function.to(device)

    def checked(output: Any, target: Any) -> Terms:
        values = function(map_tensors(_at_least_fp32, output), target)
        terms = {str(name): term for name, term in values.items()} if isinstance(values, Mapping) else {UNNAMED: values}
        if not terms or not all(isinstance(term, Tensor) and term.ndim > 0 for term in terms.values()):
            raise InputError(
                f"{config.type} must return unreduced values, one for each target or sample, so that they can be "
                'averaged over the global batch. Use `reduction="none"`, and no `.mean()` or `.sum()` over the batch.'
            )
        return terms

    return checked


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
