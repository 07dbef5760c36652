"""Samples stacked along a first dimension, as the data hands them to the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from raytrain.core.errors import InputError

IGNORE = -100
"""The label of a position that has no target."""
PAST_THE_END = 1 << 30


@dataclass(frozen=True)
class Batch:
    size: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    first: int = 0
    """The place of its first sample in the global batch."""
    documents: Tensor | None = None
    """For packed rows: the places at which each row's documents begin, in order, and then `PAST_THE_END`.
    Where documents share a prefix, a row has two lines: those places, and the document that each continues, or -1."""
    origins: Tensor | None = None
    """Where each row is a microbatch of several samples' tokens: for each token, its sample's place in the global
    batch, and its own place in that sample, which for padding is negative."""
    unpadded_tokens: int = 0
    """Likewise: the whole global batch's tokens."""
    is_slice: bool = False
    """Whether it has only one context-parallel rank's part of each row. `documents` are those of the whole rows."""
    rows_per_sample: int = 1
    """A sample's rows follow one another, as a pair's two answers do."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What the objective needs besides the target, for each row. The model never sees it."""
    reading: Callable[..., Tensor] | None = None
    """What a fused head computes for each labelled token, in place of the summed cross-entropy."""

    @property
    def row_count(self) -> int:
        return self.size * self.rows_per_sample

    def ungrouped(self) -> "Batch":
        """Each row as a sample."""
        return replace(self, size=self.row_count, first=self.first * self.rows_per_sample, rows_per_sample=1)

    def rows(self, start: int, stop: int) -> "Batch":
        stop = min(stop, self.size)
        if stop - start == self.size:
            return self
        each = self.rows_per_sample
        return self._select(lambda value: value[start * each : stop * each], stop - start, self.first + start)

    def resized(self, size: int) -> "Batch":
        """Its first samples, repeated if it has too few."""
        rows = [row % self.row_count for row in range(size * self.rows_per_sample)]
        return self._select(lambda one: one[rows] if isinstance(one, Tensor) else [one[row] for row in rows], size, 0)

    def _select(self, pick: Callable[[Any], Any], size: int, first: int) -> "Batch":
        def take(value: Any) -> Any:
            if not isinstance(value, Tensor | list) or (isinstance(value, Tensor) and value.ndim == 0):
                return value
            if len(value) != self.row_count:
                raise InputError(
                    f"data.collate made a value of length {len(value)} from {self.size} samples, so the batch cannot "
                    "be divided among workers and microbatches. Give every tensor and list one row per sample."
                )
            return pick(value)

        # A list has one item per sample, where a tuple has one per field.
        taken = map_leaves(take, self._contents, into_lists=False)
        return Batch(size, first=first, is_slice=self.is_slice, rows_per_sample=self.rows_per_sample, **taken)

    def split(self, size: int) -> list["Batch"]:
        return [self.rows(start, start + size) for start in range(0, self.size, size)]

    def microbatches(self, samples: int) -> list["Batch"]:
        return self.split(samples if self.origins is None else 1)

    def real_tokens(self, *, ends_at_last_label: bool) -> Tensor | None:
        """Which tokens are no padding. None if all."""
        if self.origins is not None:
            return self.origins[..., 1] >= 0
        if isinstance(mask := self.kwargs.get("attention_mask"), Tensor) and mask.ndim == 2:
            return mask.bool()
        return (self.target != IGNORE).flip(1).cumsum(1).flip(1) > 0 if ends_at_last_label else None

    def to(self, device: torch.device) -> "Batch":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return self._map_tensors(Tensor.pin_memory)

    def tensors(self) -> list[Tensor]:
        return tensors_in(self._contents)

    def input_tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def tokens(self) -> int:
        """The number of input tokens, or 0 if the first input is not rows of token ids."""
        first = self.kwargs.get("input_ids", next(iter(self.input_tensors()), None))
        if isinstance(first, Tensor) and first.ndim == 2 and first.dtype in (torch.int64, torch.int32):
            return first.numel()
        return 0

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, **map_tensors(change, self._contents))

    @property
    def _contents(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("args", "kwargs", "target", "documents", "origins", "extras")}


@dataclass(frozen=True)
class Probe(Batch):
    """A batch on which the model gives its logits, whatever head it is trained with."""

    in_fp32: bool = True


def has_labels(target: Any) -> bool:
    """Whether a target is a tensor of class numbers, among which `IGNORE` may stand."""
    return isinstance(target, Tensor) and target.dtype.is_signed and not target.is_floating_point()


def labelled_places(labels: Tensor) -> Tensor:
    """Within all rows, one after another."""
    return (labels.flatten() != IGNORE).nonzero().squeeze(1)


def concatenated(parts: Sequence[Any], *, into_lists: bool = True) -> Any:
    """Of nested values that are built alike. What has no rows is taken from the first."""

    def join(values: Sequence[Any]) -> Any:
        if isinstance(first := values[0], Tensor) and first.ndim:
            return torch.cat(list(values))
        return [item for value in values for item in value] if isinstance(first, list) else first

    leaves: list[list[Any]] = [[] for _ in parts]
    for part, own in zip(parts, leaves, strict=True):
        map_leaves(lambda leaf, own=own: own.append(leaf) or leaf, part, into_lists=into_lists)  # type: ignore[misc]
    joined = map(join, zip(*leaves, strict=True))
    return map_leaves(lambda _leaf: next(joined), parts[0], into_lists=into_lists) if parts[1:] else parts[0]


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors within nested tuples, lists and mappings, in order."""
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def leaves_of(value: Any) -> list[Any]:
    if (named := _fields(value)) is not None:
        value = list(named.values())
    return [leaf for item in value for leaf in leaves_of(item)] if isinstance(value, tuple | list) else [value]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping or a dataclass. The outputs of transformers models are both."""
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {one.name: getattr(value, one.name) for one in fields(value) if one.init}
    return None


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def map_leaves(change: Callable[[Any], Any], value: Any, *, into_lists: bool = True) -> Any:
    """Apply `change` to what nested mappings, tuples and lists hold."""
    if (named := _fields(value)) is not None:
        changed = {key: map_leaves(change, item, into_lists=into_lists) for key, item in named.items()}
        kind: Any = type(value)
        return kind(**changed) if is_dataclass(value) else changed
    if isinstance(value, tuple) or (into_lists and isinstance(value, list)):
        items = [map_leaves(change, item, into_lists=into_lists) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(value)
