"""Padding batches to a few lengths, so that there are few shapes to compile."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from raytrain.tensors.batch import IGNORE, Batch, has_labels, map_tensors


class Buckets:
    def __init__(self, lengths: int | list[int] | None, most: int | None) -> None:
        """`lengths` may be a number whose multiples they are. `most` is the longest that the model reads."""
        self._lengths, self._most = lengths, most or math.inf
        self.seen: set[int] = set()

    def length_for(self, length: int) -> int:
        if isinstance(self._lengths, int):
            bucket = self._lengths * math.ceil(length / self._lengths)
        else:
            bucket = min((bucket for bucket in self._lengths or () if bucket >= length), default=length)
        return max(int(min(bucket, self._most)), length)

    def pad(self, batch: Batch) -> Batch:
        if not self._lengths:
            return batch
        length = self.length_for(batch.tokens() // batch.size)
        if isinstance(self._lengths, int) or length in self._lengths:
            self.seen.add(length)
        return padded_to(batch, length)


def padded_to(batch: Batch, length: int) -> Batch:
    """Ids, masks and positions get zeros at the end, and labels are ignored there. A lesser length cuts them."""
    rows = (batch.row_count, batch.tokens() // batch.row_count)
    if length == rows[1]:
        return batch

    def pad(tensor: Tensor, value: int = 0) -> Tensor:
        return F.pad(tensor, (0, length - rows[1]), value=value) if tensor.shape == rows else tensor

    args, kwargs = map_tensors(pad, (batch.args, batch.kwargs))
    target = pad(batch.target, IGNORE) if has_labels(batch.target) else batch.target
    return replace(batch, args=args, kwargs=kwargs, target=target)
