"""Gathering the data-parallel ranks' outputs and targets, for a loss that compares samples."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from raytrain.parallel.mesh import Axis
from raytrain.parallel.tensor.collectives import padded, split_to_whole_for_parts
from raytrain.tensors.batch import Batch, map_leaves, map_tensors


@dataclass(frozen=True)
class GlobalBatch:
    """Each rank then scores all samples. That multiplies sums, counts and gradients alike, and leaves their ratios."""

    data: Axis
    samples: int
    """In all. The last ranks may have fewer than the others, or only a stand-in."""

    def output(self, own: Any) -> Any:
        return map_tensors(self._rows, own)

    def batch(self, own: Batch) -> Batch:
        """With the targets alone."""

        def gathered(leaf: Any) -> Any:
            if isinstance(leaf, list):
                return [item for items in self.data.gather(leaf) for item in items][: self.samples]
            return self._rows(leaf) if isinstance(leaf, Tensor) else leaf

        return Batch(self.samples, (), {}, map_leaves(gathered, own.target, into_lists=False))

    def _rows(self, own: Tensor) -> Tensor:
        if own.ndim == 0 or self.data.size == 1:
            return own
        most = -(-self.samples // self.data.size)
        return split_to_whole_for_parts(padded(own, 0, most), self.data, 0)[: self.samples]
