"""A second set of values for a rank's trained weights, which can stand in for them: a reference, or an average."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from raytrain.engine.checkpoints.tensor_files import read_tensors, stored_tensors
from raytrain.parallel.model import ParallelModel
from raytrain.storage.location import Location
from raytrain.tensors.chunk import Chunk

AVERAGE, REFERENCE = "ema.", "reference."
"""What their names begin with in a checkpoint."""


class ShadowWeights:
    """They are cut as the weights are, on any layout. Under LoRA they are only the adapters."""

    def __init__(self, model: ParallelModel, prefix: str, dtypes: Mapping[str, torch.dtype] | None = None) -> None:
        """Begins with the weights' present values. `dtypes` are narrower types that hold those exactly."""
        self._model, self._prefix = model, prefix
        self._names = [name for name, weight in model.weights.items() if weight.parameter.requires_grad]
        pairs = zip(self._names, self._weights(), strict=True)
        self._values = [weight.to((dtypes or {}).get(name, weight.dtype), copy=True) for name, weight in pairs]

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        own = [weight.clone() for weight in self._weights()]
        _copy(self._values, into=self._weights())
        try:
            yield
        finally:
            _copy(own, into=self._weights())

    def follow(self, decay: float) -> None:
        for value, weight in zip(self._values, self._weights(), strict=True):
            value.lerp_(weight, 1 - decay)

    def state(self) -> dict[str, Chunk]:
        pairs = zip(self._names, self._values, strict=True)
        return {self._prefix + name: self._model.chunk_of(name).holding(value) for name, value in pairs}

    def restore(self, folder: Location | None) -> None:
        """From a checkpoint, or if that has none, from the weights as they are now."""
        stored = stored_tensors(folder) if folder else {}
        found = [stored.get(self._prefix + name) for name in self._names]
        pairs = zip(self._weights(), found, strict=True)
        self._values = [
            weight.to(entry.properties.dtype if entry else weight.dtype, copy=True) for weight, entry in pairs
        ]
        if folder:
            read_tensors(folder, {name: chunk for name, chunk in self.state().items() if name in stored})

    def _weights(self) -> list[Tensor]:
        return [self._model.chunk_of(name).tensor for name in self._names]


def _copy(values: list[Tensor], into: list[Tensor]) -> None:
    for value, place in zip(values, into, strict=True):
        place.copy_(value)
