"""A model's output layer and its cross-entropy as one operation, which holds the logits of only a few tokens at a time.

A chunk's logits are turned into their own gradient in place, and multiplied out at once. So the forward pass does the
backward pass's work as well, and nothing is computed twice.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.core import devices
from raytrain.core.batch import IGNORE, has_labels
from raytrain.core.errors import InputError
from raytrain.parallel.fakes import FakeTensor
from raytrain.parallel.tensor.collectives import whole_for_parts
from raytrain.parallel.tensor.layers import SplitLogits

_INSTEAD = "Set performance.fused_loss to false."


def exponentiate(logits: Tensor, largest: Tensor) -> Tensor:
    """In place, and without dividing by the sums that this gives: it costs less to divide the narrow matrices."""
    powers = logits.float().sub_(largest).exp_()
    logits.copy_(powers)
    return powers.sum(0)


def _exponentiate_in_slices(logits: Tensor, largest: Tensor) -> Tensor:
    """Uncompiled, each operation is a pass over memory, unless what it works on is still in the cache."""
    rows = max(devices.cached_numbers(logits.device) // logits.size(1), 1)
    return torch.stack([exponentiate(part, largest) for part in logits.split(rows)]).sum(0)


class FusedHead:
    """While it is `scoring`, the layer gives two numbers in place of logits: the summed loss and the right guesses."""

    def __init__(
        self, layer: nn.Module, split: SplitLogits | None = None, kernel: Callable[..., Tensor] | None = None
    ) -> None:
        self._layer: Any = layer
        self._split, self._exponentiate = split, kernel or _exponentiate_in_slices
        self._labels: Tensor | None = None
        self._scores = torch.empty(0)
        self._logits = layer.forward
        layer.forward = self._forward

    @contextmanager
    def scoring(self, labels: Any) -> Iterator[None]:
        if not has_labels(labels):
            raise InputError(f"This batch has no class labels, unlike the first. {_INSTEAD}")
        self._labels = labels
        try:
            yield
        finally:
            self._labels = None

    def scores_in(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if output.untyped_storage() is not self._scores.untyped_storage():
            raise InputError(f"On this batch the model goes on after its output layer, unlike on the first. {_INSTEAD}")
        return output[0], output[1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, hidden: Tensor) -> Tensor:
        if self._labels is None:
            return self._logits(hidden)
        if hidden.shape[:-1] != self._labels.shape:
            raise InputError(
                f"The labels have the shape {list(self._labels.shape)}, and the model's outputs "
                f"{list(hidden.shape[:-1])}. Give one label for each output."
            )
        hidden, labels = hidden.to(devices.compute_dtype(hidden)).flatten(0, -2), self._labels.flatten().long()
        if self._split:
            hidden = whole_for_parts(hidden, self._split.axis, 0)
        # Where it costs no wait, prompts and padding are left out.
        if not devices.runs_ahead(hidden.device) and not isinstance(labels, FakeTensor):
            hidden, labels = hidden[labels != IGNORE], labels[labels != IGNORE]
        with torch.autocast(hidden.device.type, enabled=False):
            scores = _Scores.apply(self, torch.is_grad_enabled(), labels, hidden, self._layer.weight, self._layer.bias)
        self._scores = scores.detach()
        return scores

    def score_chunk(self, logits: Tensor, labels: Tensor, *, counts_right: bool) -> tuple[Tensor, Tensor]:
        """Takes classes x tokens. Gives the scores, and each token's factor that makes `logits` their gradient."""
        split, present = self._split, labels != IGNORE
        places = labels - split.own.start if split else labels
        is_own = present & (places >= 0) & (places < len(logits)) if split else present
        places = places.where(is_own, 0)[None]
        right = torch.zeros((), device=logits.device)
        if counts_right:
            right += ((split.argmax(logits.T) if split else logits.argmax(0)) == labels).sum()

        largest, picked = logits.amax(0).float(), logits.gather(0, places)[0].float()
        largest = split.axis.largest(largest) if split else largest
        picked -= largest
        totals = torch.stack([self._exponentiate(logits, largest), picked.where(is_own, 0)])
        sums, of_label = split.axis.sum(totals) if split else totals
        logits.scatter_(0, places, (picked.exp() - sums.where(is_own, 0)).to(logits.dtype)[None])
        return torch.stack([(sums.log() - of_label).where(present, 0).sum(), right]), present / sums

    def chunks(self, hidden: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """All of one size, and the same on each rank of a tensor group."""
        classes = self._split.widest if self._split else len(self._layer.weight)
        size = chunk_size(len(labels), classes * hidden.element_size(), gpu=hidden.is_cuda)
        for start in range(0, len(labels), size):
            missing = max(start + size - len(labels), 0)
            rows, own = hidden[start : start + size], labels[start : start + size]
            yield (F.pad(rows, (0, 0, 0, missing)), F.pad(own, (0, missing), value=IGNORE)) if missing else (rows, own)


def chunk_size(tokens: int, bytes_per_token: int, *, gpu: bool) -> int:
    """A multiple of 16, which the matrix units need."""
    chunks = math.ceil(tokens / max(devices.logits_budget(gpu) // bytes_per_token, 256))
    return 16 * math.ceil(tokens / chunks / 16) if tokens else 1


class _Scores(torch.autograd.Function):
    """The logits lie as classes x tokens, so that an odd vocabulary misaligns no row."""

    @staticmethod
    def forward(
        ctx: Any, head: FusedHead, trains: bool, labels: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        wants_hidden, wants_weight, wants_bias = (trains and needed for needed in ctx.needs_input_grad[3:])
        matrix, scores = weight.to(hidden.dtype), torch.zeros(2, device=hidden.device)
        to_hidden = [hidden.new_zeros((0, hidden.size(1)), dtype=torch.float32)]
        to_weight = torch.zeros_like(weight) if wants_weight else None
        to_bias = torch.zeros_like(bias) if wants_bias and bias is not None else None
        for rows, own in head.chunks(hidden, labels):
            logits = matrix @ rows.T if bias is None else torch.addmm(bias.to(rows.dtype)[:, None], matrix, rows.T)
            found, factors = head.score_chunk(logits, own, counts_right=not trains)
            scores += found
            if wants_hidden:
                to_hidden.append((logits.T @ matrix) * factors[:, None])
            if to_weight is not None:
                devices.add_product(to_weight, logits, (rows * factors[:, None]).to(rows.dtype))
            if to_bias is not None:
                to_bias += logits @ factors.to(rows.dtype)
            del logits  # before the next are made
        ctx.gradients = [torch.cat(to_hidden)[: len(labels)] if wants_hidden else None, to_weight, to_bias]
        return scores

    @staticmethod
    def backward(ctx: Any, to_scores: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # autograd copies a gradient that anything else still holds
        return None, None, None, *(None if gradient is None else gradient.mul_(to_scores[0]) for gradient in gradients)
