"""A user's dataset that can only be iterated over."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.tensors.devices import seed_generators

_FIRST_BUFFER, _MOST_BUFFER = 32, 1024


def is_iterable_only(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    is_reusable = hasattr(dataset, "__iter__") and not hasattr(dataset, "__next__")
    return isinstance(dataset, torch.utils.data.IterableDataset) or (is_reusable and not is_indexed)


@dataclass(frozen=True)
class IterableBuffers:
    dataset: Any
    seed: int

    def __call__(self, number: int, place: Any) -> Iterator[tuple[list[Any], Any]]:
        """A place is an epoch, the samples that it has given, and the dataset's `state_dict` if it has one."""
        first_epoch, done, state = place or (0, 0, None)
        for epoch in count(first_epoch):
            buffer = []
            for sample in self.samples(epoch, done, state):
                buffer.append(sample)
                done += 1
                if len(buffer) == min(_FIRST_BUFFER << min(number, 32), _MOST_BUFFER):
                    yield buffer, [epoch, done, self._state()]
                    buffer, number = [], number + 1
            if not done:
                raise InputError(
                    f"data: pass {epoch + 1} over the dataset gives no sample. `__iter__` must start anew."
                )
            if buffer:
                yield buffer, [epoch + 1, 0, None]
                number += 1
            done, state = 0, None

    def samples(self, epoch: int, done: int = 0, state: Any = None) -> Iterator[Any]:
        """Without a state, those that are `done` are read again. What it draws follows from each sample's place."""
        seed_generators(derive_seed(self.seed, "iterator", epoch))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if state is not None:
            self.dataset.load_state_dict(state)
        iterator, end = iter(self.dataset), object()
        for place in count(0 if state is None else done):
            seed_generators(derive_seed(self.seed, "iterator", epoch, place))
            if (sample := next(iterator, end)) is end:
                return
            if place >= done:
                yield sample

    def _state(self) -> Any:
        if not hasattr(self.dataset, "state_dict") or not hasattr(self.dataset, "load_state_dict"):
            return None
        try:
            return json.loads(json.dumps(self.dataset.state_dict()))
        except (TypeError, ValueError) as error:
            raise InputError(f"data: the dataset's `state_dict` cannot be saved: {error}. Use plain values.") from None
