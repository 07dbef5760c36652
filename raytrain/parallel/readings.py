"""What an objective reads from the logits of labelled tokens, a few tokens at a time.

A reading does not know whether the output layer is fused, and is told if the vocabulary is split over ranks.
Its gradient is not known before the backward pass, which therefore computes the logits again.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytrain.parallel.tensor.collectives import gather_features, partial_to_whole, split_to_whole_for_parts
from raytrain.parallel.tensor.layers import SplitLogits
from raytrain.tensors import devices

Reading = Callable[[Tensor, Tensor, SplitLogits | None], Tensor]
"""Takes some tokens' logits in fp32, and their places among the microbatch's tokens. It gives a value for each."""
_BYTES_FOR_A_LOGIT = 12
"""Itself, the logarithm of its probability, and a gradient."""


def log_probs(labels: Tensor, temperature: float = 1.0) -> Reading:
    def read(logits: Tensor, places: Tensor, split: SplitLogits | None) -> Tensor:
        logits, own = logits if temperature == 1 else logits / temperature, labels.flatten()[places]
        return -(split.cross_entropy(logits, own) if split else F.cross_entropy(logits, own, reduction="none"))

    return read


def divergence_from(teacher: Callable[[Tensor, SplitLogits | None], Tensor], temperature: float) -> Reading:
    """KL(teacher ‖ student). `teacher` gives its logits at some places, split as the student's are."""

    def read(logits: Tensor, places: Tensor, split: SplitLogits | None) -> Tensor:
        ours, theirs = (_log_softmax(one / temperature, split) for one in (logits, teacher(places, split)))
        divergence = (theirs.exp() * (theirs - ours)).sum(-1)
        return partial_to_whole(divergence, split.axis, 0) if split else divergence

    return read


def whole_logits(logits: Tensor, _places: Tensor, split: SplitLogits | None) -> Tensor:
    return gather_features(logits, split.axis, split.classes) if split else logits


def _log_softmax(logits: Tensor, split: SplitLogits | None) -> Tensor:
    if not split:
        return logits.log_softmax(-1)
    return logits - split_to_whole_for_parts(logits.logsumexp(-1)[None], split.axis, 0).logsumexp(0)[:, None]


def read_logits(reading: Reading, logits: Tensor, places: Tensor, split: SplitLogits | None) -> Tensor:
    """For a model that has given all of its logits."""

    def read(part: Tensor, own: Tensor) -> Tensor:
        return reading(part.float(), own, split)

    size = _tokens_at_once(split.widest if split else logits.size(-1), logits)
    chunks = list(zip(logits.flatten(0, -2)[places].split(size), places.split(size), strict=True))
    if len(chunks) == 1 or not logits.requires_grad:
        return torch.cat([read(*chunk) for chunk in chunks])
    return torch.cat([checkpoint(read, *chunk, use_reentrant=False) for chunk in chunks])


def read_hidden_states(
    read: Callable[[Tensor, Tensor], Tensor], places: Tensor, classes: int, hidden: Tensor, weight: Tensor, bias: Any
) -> Tensor:
    """For a fused output layer. `classes` is the most that any rank has."""
    return _Read.apply(read, places, _tokens_at_once(classes, hidden), hidden, weight, bias)


def _tokens_at_once(classes: int, like: Tensor) -> int:
    return max(devices.logits_budget(like.is_cuda) // (classes * _BYTES_FOR_A_LOGIT) // 16 * 16, 256)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: Any, places: Tensor, size: int, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.read, ctx.size = read, size
        ctx.save_for_backward(places, hidden, weight, bias)
        layer = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        chunks = zip(hidden.split(size), places.split(size), strict=True)
        return torch.cat([read(F.linear(rows, *layer), own) for rows, own in chunks])

    @staticmethod
    def backward(ctx: Any, to_values: Tensor) -> tuple[Tensor | None, ...]:
        places, hidden, weight, bias = ctx.saved_tensors
        _, wants_weight, wants_bias = ctx.needs_input_grad[3:]
        matrix, offset = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        to_hidden, to_weight, to_bias = [], None, torch.zeros_like(bias) if wants_bias else None
        for rows, own, to_own in zip(*(one.split(ctx.size) for one in (hidden, places, to_values)), strict=True):
            logits = F.linear(rows, matrix, offset).requires_grad_()
            with torch.enable_grad():
                (to_logits,) = torch.autograd.grad(ctx.read(logits, own), logits, to_own)
            to_hidden.append(to_logits @ matrix)
            if wants_weight:
                to_weight = devices.add_product(to_weight, to_logits.T, rows)
            if to_bias is not None:
                to_bias += to_logits.sum(0, dtype=torch.float32)
            del logits, to_logits  # before the next are made
        return None, None, None, torch.cat(to_hidden), to_weight, to_bias
