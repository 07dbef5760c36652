"""The global batch of a step, and one data-parallel rank's slice of it."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import default_collate

from raytrain.config.schema.experiment import Experiment
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.data.context import ContextSlices
from raytrain.data.order import Mixture, SampleOrder
from raytrain.data.packing import PaddingFree, with_documents
from raytrain.data.samples import SampleSource
from raytrain.data.streaming import Cursor, SampleStream
from raytrain.tensors.batch import Batch, map_tensors
from raytrain.tensors.devices import seed_generators


class Batches:
    """What data-parallel rank `rank` of `ranks` works on. Every batch is a function of its number alone."""

    def __init__(self, source: SampleSource, experiment: Experiment, rank: int = 0, ranks: int = 1) -> None:
        self.padding_free: PaddingFree | None = None
        """If it is set, a training batch is this rank's rows of packed samples."""
        self.context: ContextSlices | None = None
        """If it is set, a batch has only this rank's slice of each microbatch."""
        self.skips: Sequence[tuple[int, int]] = ()
        """Before each of these steps, so many batches are passed over."""
        self._source = source
        self._rank, self._ranks = rank, ranks
        self._size = experiment.train.global_batch_size
        self._seed = experiment.seed
        self._collate = usercode.resolve(experiment.data.collate) if experiment.data.collate else source.collate
        self.runs_user_code = experiment.data.is_random or experiment.data.collate is not None
        sizes, self._overfit = [len(part) for part in source.train], experiment.train.overfit_samples
        self.train_samples = min(sum(sizes), self._overfit or sum(sizes))
        self.val_samples = min(len(source.val), experiment.eval.max_samples or len(source.val))
        self.val_batches = math.ceil(self.val_samples / self._size)
        self._mixture = Mixture(source.weights)
        self._streams = {part: one for part, one in enumerate(source.train) if isinstance(one, SampleStream)}
        self.is_stream = bool(self._streams) and not self._overfit
        shuffle = experiment.data.shuffle and not self._streams  # a stream shuffles itself
        self._orders = [
            SampleOrder(size, derive_seed(self._seed, "part", part) if part else self._seed, shuffle)
            for part, size in enumerate([self.train_samples] if self._overfit else sizes)
        ]
        self._shift = 0

    def position(self, step: int) -> int:
        """How many samples have been used up after a step."""
        return (step + self.skipped(step)) * self._size + self._shift

    def skipped(self, step: int) -> int:
        return sum(count for first, count in self.skips if first <= step)

    def cursors(self, step: int) -> list[Cursor]:
        """From which each stream reads on after a step."""
        position, streams = self.position(step), self._streams if self.is_stream else {}
        return [stream.cursor(self._mixture.draws_before(position, part)) for part, stream in streams.items()]

    def seek(self, step: int, position: int, cursors: Sequence[Cursor] = ()) -> None:
        """Go on from a position. It follows from the step, unless the earlier steps had another batch size."""
        self._shift += position - self.position(step)
        for part, stream in self._streams.items() if self.is_stream else ():
            stream.seek(self._mixture.draws_before(position, part), cursors[part] if part < len(cursors) else None)

    def train(self, step: int) -> Batch:
        def sample_at(position: int) -> Any:
            sample = self._sample_at(position)
            if self._source.length_at is None:
                return sample
            length = self._source.length_at(step)
            return map_tensors(lambda sequence: sequence[:length], sample)

        return self._own_part("train", range(self.position(step) - self._size, self.position(step)), sample_at)

    def ends_epoch(self, step: int) -> bool:
        return self.position(step) // self.train_samples > self.position(step - 1) // self.train_samples

    def val(self, number: int) -> Batch:
        """The last batch may be short. If that leaves this rank nothing, it gets a stand-in that must not count."""
        return self._own_part("val", self._val_positions(number), self._source.val.__getitem__)

    def first_val(self, count: int) -> Batch:
        """The same on every rank."""
        whole = copy.copy(self)
        whole._rank, whole._ranks = 0, 1
        return whole._slice("val", range(min(count, self.val_samples)), self._source.val.__getitem__)

    def val_share(self, number: int) -> tuple[int, int, int]:
        """How many samples of a validation batch this rank has, the most that any rank has, and how many there are."""
        samples = len(self._val_positions(number))
        return len(self._own_rows(samples)), math.ceil(samples / self._ranks), samples

    def _sample_at(self, position: int) -> Any:
        """Each part goes through its own epochs. Overfitting goes through the first positions of the unshuffled mix."""
        if self._overfit:
            part, draw = self._mixture[self._orders[0][position]]
            return self._source.train[part][draw % len(self._source.train[part])]
        part, draw = self._mixture[position]
        return self._source.train[part][self._orders[part][draw]]

    def _val_positions(self, number: int) -> range:
        return range(number * self._size, min((number + 1) * self._size, self.val_samples))

    def _own_rows(self, samples: int) -> range:
        share = math.ceil(samples / self._ranks)
        return range(samples)[self._rank * share : (self._rank + 1) * share]

    def _own_part(self, split: str, positions: range, sample_at: Callable[[int], Any]) -> Batch:
        batch = self._slice(split, positions, sample_at)
        if not self.context:
            return batch
        return replace(self.context.of(batch), unpadded_tokens=batch.unpadded_tokens or batch.tokens() * self._ranks)

    def _slice(self, split: str, positions: range, sample_at: Callable[[int], Any]) -> Batch:
        rows = self._own_rows(len(positions)) or range(1)

        def load(position: int) -> Any:
            self._seed_user_code(split, "sample", position)
            return sample_at(position)

        if self._collate is None:
            own = _stack([load(position) for position in positions[rows.start : rows.stop]])
            return with_documents(replace(own, first=rows.start))
        # What a collate function makes of a sample may depend on the others, through padding or mixing.
        samples = [load(position) for position in positions]
        self._seed_user_code(split, "collate", positions.start)
        whole = _as_batch(self._collate(samples), len(samples))
        if self.padding_free and split == "train":
            return self.padding_free.share(whole, self._rank, self._ranks)
        return with_documents(whole.rows(rows.start, rows.stop))

    def _seed_user_code(self, *purpose: str | int) -> None:
        if self.runs_user_code:
            seed_generators(derive_seed(self._seed, *purpose))


def _stack(samples: list[Any]) -> Batch:
    try:
        stacked = _stack_field(samples)
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        raise InputError(
            f"The samples of a batch cannot be stacked ({error}). "
            "Set data.collate to a function that pads or combines them."
        ) from None
    return _as_batch(stacked, len(samples))


def _stack_field(values: Sequence[Any], *, outermost: bool = True) -> Any:
    """Like torch's default, but tuples stay tuples and a list of numbers is a row, not a tuple of fields."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _stack_field([value[key] for value in values], outermost=False) for key in first}
    if isinstance(first, list) and not outermost and all(isinstance(item, int | float) for item in first):
        return torch.tensor(values)
    if isinstance(first, tuple | list):
        return tuple(_stack_field(field, outermost=False) for field in zip(*values, strict=True))
    if isinstance(first, float):
        return torch.tensor(values)  # torch's default would make these float64
    return None if first is None else default_collate(list(values))


def _as_batch(collated: Any, size: int) -> Batch:
    if isinstance(collated, Batch):
        return collated
    if isinstance(collated, Mapping):
        inputs = dict(collated)
        target = inputs.pop("labels", None)
        return Batch(size, (), inputs, target)
    if not isinstance(collated, tuple | list):
        return Batch(size, (collated,), {}, None)
    if len(collated) not in (1, 2):
        raise InputError(
            f"A sample has {len(collated)} parts. Make it an (input, target) pair, or a dict of the model's keyword "
            "inputs with the target under `labels`."
        )
    return Batch(size, (collated[0],), {}, collated[1] if len(collated) == 2 else None)
