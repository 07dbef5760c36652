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

from raytrain.core.errors import InputError
from raytrain.parallel.fakes import FakeTensor
from raytrain.parallel.readings import Reading, read_hidden_states
from raytrain.parallel.tensor.collectives import whole_for_parts
from raytrain.parallel.tensor.layers import SplitLogits
from raytrain.tensors import devices
from raytrain.tensors.batch import IGNORE, has_labels, labelled_places

_INSTEAD = "Set performance.fused_loss to false."
_CHANGED = f"On this batch the model goes on after its output layer in another way than on the first. {_INSTEAD}"


def exponentiate(logits: Tensor, largest: Tensor, cap: float | None) -> Tensor:
    """In place, and without dividing by the sums that this gives: it costs less to divide the narrow matrices."""
    if cap is None:
        powers = logits.float().sub_(largest).exp_()
        logits.copy_(powers)
    else:
        powers = (_capped(logits, cap) - largest).exp_()
        logits.copy_(powers * _slope(logits, cap))
    return powers.sum(0)


def _exponentiate_in_slices(logits: Tensor, largest: Tensor, cap: float | None) -> Tensor:
    """Uncompiled, each operation is a pass over memory, unless what it works on is still in the cache."""
    return torch.stack([exponentiate(part, largest, cap) for part in _slices(logits)]).sum(0)


def _largest(logits: Tensor) -> Tensor:
    """A CPU takes three times as long over the maximum of 16-bit numbers as over widening them for it."""
    if not logits.is_cpu or logits.dtype == torch.float32:
        return logits.amax(0)
    return torch.stack([part.float().amax(0) for part in _slices(logits)]).amax(0)


def _slices(logits: Tensor) -> tuple[Tensor, ...]:
    return logits.split(max(devices.cached_numbers(logits.device) // logits.size(1), 1))


def _is_free_to_read(tensor: Tensor) -> bool:
    return not devices.runs_ahead(tensor.device) and not isinstance(tensor, FakeTensor)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.float() if cap is None else cap * logits.float().tanh()


def _slope(logits: Tensor, cap: float | None) -> Tensor | float:
    """The derivative of `_capped`."""
    return 1.0 if cap is None else cap * (1 - logits.float().tanh().square())


class FusedHead:
    """While it is `scoring`, the layer gives two numbers in place of logits: the summed loss and the right guesses.

    A model that scales or caps its logits will do so to these. It is given zeros, which carry the scores' gradient,
    and a one, which shows what it did.
    """

    def __init__(
        self,
        layer: nn.Module,
        split: SplitLogits | None = None,
        kernel: Callable[..., Tensor] | None = None,
        *,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        """`scale` and `cap` are those of an `OutputLayer`."""
        self._layer: Any = layer
        self._split, self._exponentiate = split, kernel or _exponentiate_in_slices
        self._scale, self._cap, self._goes_on = scale, cap, scale != 1 or cap is not None
        self._labels: Tensor | None = None
        self._reading: Reading | None = None
        self._scores = torch.empty(0)
        self._logits = layer.forward
        layer.forward = self._forward

    @contextmanager
    def scoring(self, labels: Any, reading: Reading | None = None) -> Iterator[None]:
        """With a `reading`, the scores are its values for the labelled tokens."""
        if not has_labels(labels):
            raise InputError(f"This batch has no class labels, unlike the first. {_INSTEAD}")
        self._labels, self._reading = labels, reading
        try:
            yield
        finally:
            self._labels = self._reading = None

    def scores_in(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if not self._goes_on:
            if output.untyped_storage() is not self._scores.untyped_storage():
                raise InputError(_CHANGED)
            return output[0], output[1]
        scores = self.values_in(output)
        return scores[0], scores[1]

    def values_in(self, output: Tensor) -> Tensor:
        """From the zeros and the one that the model was given."""
        of_one = self._scale if self._cap is None else self._cap * math.tanh(self._scale)
        is_as_traced = (output[:-1] == 0).all() & ((output[-1] - of_one).abs() <= 1e-5 * of_one)
        if _is_free_to_read(output) and not is_as_traced:
            raise InputError(_CHANGED)
        if len(output) == 1 and not output.requires_grad:
            return self._scores
        return (self._scores + output[:-1] / (self._scale * (self._cap or 1))).where(is_as_traced, torch.nan)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, hidden: Tensor) -> Tensor:
        if self._labels is None:
            return self._logits(hidden)
        if hidden.shape[:-1] != self._labels.shape:
            raise InputError(
                f"The labels have the shape {list(self._labels.shape)}, and the model's outputs "
                f"{list(hidden.shape[:-1])}. Give one label for each output."
            )
        bias = self._layer.bias
        if self._scale != 1:
            hidden, bias = hidden * self._scale, None if bias is None else bias * self._scale
        hidden, labels = hidden.to(devices.compute_dtype(hidden)).flatten(0, -2), self._labels.flatten().long()
        if self._split:
            hidden = whole_for_parts(hidden, self._split.axis, 0)
        if self._reading:
            values = self._read(self._reading, hidden, labelled_places(labels), bias)
            self._scores = values.detach()
            return F.pad(values - self._scores, (0, 1), value=1) if values.requires_grad else values.new_ones(1)
        # Where it costs no wait, prompts and padding are left out.
        if _is_free_to_read(labels):
            hidden, labels = hidden[labels != IGNORE], labels[labels != IGNORE]
        with torch.autocast(hidden.device.type, enabled=False):
            scores = _Scores.apply(self, torch.is_grad_enabled(), labels, hidden, self._layer.weight, bias)
        self._scores = scores.detach()
        return F.pad(scores - self._scores, (0, 1), value=1) if self._goes_on else scores

    def _read(self, reading: Reading, hidden: Tensor, places: Tensor, bias: Tensor | None) -> Tensor:
        def read(logits: Tensor, own: Tensor) -> Tensor:
            return reading(_capped(logits, self._cap), own, self._split)

        classes = self._split.widest if self._split else len(self._layer.weight)
        with torch.autocast(hidden.device.type, enabled=False):
            return read_hidden_states(read, places, classes, hidden[places], self._layer.weight, bias)

    def score_chunk(self, logits: Tensor, labels: Tensor, *, counts_right: bool) -> tuple[Tensor, Tensor]:
        """Takes classes x tokens. Gives the scores, and each token's factor that makes `logits` their gradient."""
        split, present = self._split, labels != IGNORE
        places = labels - split.own.start if split else labels
        is_own = present & (places >= 0) & (places < len(logits)) if split else present
        # Not `scatter_`, which on a CPU makes an fp32 copy of all 16-bit logits.
        of_labels = places.where(is_own, 0), torch.arange(len(labels), device=labels.device)
        right = torch.zeros((), device=logits.device)
        if counts_right:
            right += ((split.argmax(logits.T) if split else logits.argmax(0)) == labels).sum()

        cap, picked = self._cap, logits[of_labels]
        largest, slope = _capped(_largest(logits), cap), _slope(picked, cap)
        largest = split.axis.largest(largest) if split else largest
        picked = _capped(picked, cap) - largest
        totals = torch.stack([self._exponentiate(logits, largest, cap), picked.where(is_own, 0)])
        sums, of_label = split.axis.sum(totals) if split else totals
        logits[of_labels] = ((picked.exp() - sums.where(is_own, 0)) * slope).to(logits.dtype)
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
        to_weight = None
        to_bias = torch.zeros_like(bias) if wants_bias and bias is not None else None
        for rows, own in head.chunks(hidden, labels):
            logits = matrix @ rows.T if bias is None else torch.addmm(bias.to(rows.dtype)[:, None], matrix, rows.T)
            found, factors = head.score_chunk(logits, own, counts_right=not trains)
            scores += found
            if wants_hidden:
                to_hidden.append((logits.T @ matrix) * factors[:, None])
            if wants_weight:
                to_weight = devices.add_product(to_weight, logits, (rows * factors[:, None]).to(rows.dtype))
            if to_bias is not None:
                to_bias += logits @ factors.to(rows.dtype)
            del logits  # before the next are made
        if wants_weight and to_weight is None:  # no token has a label
            to_weight = torch.zeros_like(weight)
        ctx.gradients = [torch.cat(to_hidden)[: len(labels)] if wants_hidden else None, to_weight, to_bias]
        return scores

    @staticmethod
    def backward(ctx: Any, to_scores: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # autograd copies a gradient that anything else still holds
        return None, None, None, *(None if gradient is None else gradient.mul_(to_scores[0]) for gradient in gradients)
