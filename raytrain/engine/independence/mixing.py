"""Detecting a model or loss that mixes samples: samples give other values together than in two halves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.engine.independence.trial import TrialOutput, TrialPass, TrialSamples
from raytrain.parallel.model import ParallelModel
from raytrain.tensors.batch import Batch, tensors_in

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 3e-2
_MOST_COMPARED, _AT_ONCE, _SMALL_WEIGHT, _SEEDS = 1 << 20, 1 << 16, 4096, 24


class Mixing(IntEnum):
    NONE = 0
    CALLS = 1
    """Each forward pass changes the model, whatever its samples, as under spectral norm."""
    LOSS = 2
    """The loss or a metric compares samples, and the model's outputs can be gathered for it."""
    CALLS_AND_LOSS = 3
    MODEL = 4


def find_mixing(trial: TrialPass, samples: TrialSamples, model: ParallelModel, *, draws_for_all: bool) -> Mixing:
    """Every rank calls this, and all get the same answer.

    A number that is drawn for all samples may decide whether they are mixed, as in mixup. So other seeds are tried.
    """
    with _with_weights_moved(model):
        model.draws.seed("trial")
        found = [_mixing_by_state(trial, samples.few, samples.others)]
        found += [_mixing_in(trial, group) for group in (*samples.groups, samples.many) if group]
        for number in range(_SEEDS if draws_for_all else 0):
            model.draws.seed("trial", number)
            found += [_mixing_in(trial, group) for group in samples.groups[:1]]
    kinds = {kind for rank in model.mesh.world.gather(found) for kind in rank}
    return max(*kinds, Mixing.CALLS_AND_LOSS if {Mixing.CALLS, Mixing.LOSS} <= kinds else Mixing.NONE)


def _mixing_by_state(trial: TrialPass, few: Batch, others: Batch) -> Mixing:
    """Whether a pass leaves something behind that a checkpoint stores, or that shows in the next pass."""
    (first, again), (other, after_other) = trial.run(few, few), trial.run(others, few)
    tolerance = _tolerance(trial)
    if not _are_alike((first.changes, again.output), (other.changes, after_other.output), tolerance):
        return Mixing.MODEL  # as by a running average
    is_settled = _are_alike(first.changes, again.changes, 0) and _are_alike(first.output, again.output, tolerance)
    return Mixing.NONE if is_settled else Mixing.CALLS


def _mixing_in(trial: TrialPass, group: Batch) -> Mixing:
    together, *apart = (trial.run(batch)[0] for batch in (group, *group.split(group.size // 2)))
    if not all(_are_alike(together.changes, half.changes, _tolerance(trial)) for half in apart):
        return Mixing.MODEL
    return _mixing_of(together, apart, group.size, _tolerance(trial))


def _tolerance(trial: TrialPass) -> float:
    return _TOLERANCE if trial.in_fp32 else _TOLERANCE_IN_16_BITS


def _mixing_of(together: TrialOutput, apart: Sequence[TrialOutput], samples: int, tolerance: float) -> Mixing:
    outputs = list(zip(*(tensors_in(result.output) for result in (together, *apart)), strict=False))
    # Any other is a constant, a summary, or cut to its longest sample. Whether that matters shows in the loss.
    of_samples = [(whole, parts) for whole, *parts in outputs if whole.numel() == sum(map(Tensor.numel, parts))]
    for whole, parts in of_samples:
        compare = _hold_the_same_rows if _has_rows(whole, parts, samples) else _hold_the_same
        if not compare(whole, parts, tolerance):
            return Mixing.MODEL
    values = zip(*(result.values for result in (together, *apart)), strict=False)
    if all(_hold_the_same(whole, parts, tolerance) for whole, *parts in values):
        return Mixing.NONE
    can_gather = all(_is_gatherable(whole, parts, samples, tolerance) for whole, *parts in outputs)
    return Mixing.LOSS if can_gather else Mixing.MODEL


def _hold_the_same(whole: Tensor, parts: Sequence[Tensor], tolerance: float) -> bool:
    """In any order, since the samples need not lie along the first axis."""
    if whole.numel() > _MOST_COMPARED and whole.size(-1) == parts[0].size(-1):
        whole, *parts = map(_projected, (whole, *parts))
    joined = torch.cat([part.flatten() for part in parts])
    return _are_close(whole.flatten().double().sort().values, joined.double().sort().values, tolerance)


def _hold_the_same_rows(whole: Tensor, parts: Sequence[Tensor], tolerance: float) -> bool:
    if whole.numel() > _MOST_COMPARED:
        whole, *parts = map(_projected, (whole, *parts))
    return _are_close(whole, torch.cat(list(parts)), tolerance)


def _projected(tensor: Tensor) -> Tensor:
    """Without its last axis, such as the vocabulary, which would make comparing slow."""
    return tensor.float() @ torch.arange(tensor.size(-1), device=tensor.device).float().sin()


def _has_rows(whole: Tensor, parts: Sequence[Tensor], samples: int) -> bool:
    return whole.shape[:1] == (samples,) and all(part.shape == (samples // 2, *whole.shape[1:]) for part in parts)


def _is_gatherable(whole: Tensor, parts: Sequence[Tensor], samples: int, tolerance: float) -> bool:
    if whole.ndim == 0:
        return all(_are_close(whole, part, tolerance) for part in parts)
    return _has_rows(whole, parts, samples) and _hold_the_same_rows(whole, parts, tolerance)


def _are_alike(one: Any, other: Any, tolerance: float) -> bool:
    """Of the tensors within. A tolerance of 0 asks for the very same values."""
    ones, others = tensors_in(one), tensors_in(other)
    compare = partial(_are_close, tolerance=tolerance) if tolerance else torch.equal
    return len(ones) == len(others) and all(map(compare, ones, others))


def _are_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if one.shape != other.shape:
        return False
    squares = torch.zeros(2, dtype=torch.float64, device=one.device)
    # In slices, since logits in float64 would take more memory than a step does.
    for slices in zip(one.flatten().split(_AT_ONCE), other.flatten().split(_AT_ONCE), strict=True):
        # Masked places may hold infinity or the lowest float, beside which no difference would count.
        first, second = (x.where(x.abs() < 1e8, 0) for x in map(Tensor.double, slices))
        squares += torch.stack([(first - second).square().sum(), first.square().sum()])
    difference, size = squares.sqrt().tolist()
    return bool(difference <= tolerance * size + 1e-6)


@contextmanager
def _with_weights_moved(model: ParallelModel) -> Iterator[None]:
    """A layer that starts at zero would hide what comes before it, and a teacher equal to its student its updates."""
    values = (weight.chunk.tensor for weight in model.weights.values())
    zeros = [tensor for tensor in values if tensor.is_floating_point() and not tensor.count_nonzero()]
    trained = [weight.chunk.tensor for weight in model.weights.values() if weight.parameter.requires_grad]
    small = [(tensor, tensor.detach().clone()) for tensor in trained if tensor.numel() <= _SMALL_WEIGHT]
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for tensor, _ in small:
            tensor.mul_(0.99)
        for tensor in zeros:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * (0.1 if tensor.ndim < 2 else 0.02))
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor in zeros:
                tensor.zero_()
            for tensor, value in small:
                tensor.copy_(value)
