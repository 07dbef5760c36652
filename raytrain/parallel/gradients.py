"""Bringing together the gradients of weights that several ranks hold."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from raytrain.parallel.mesh import Axis

_BUCKET_BYTES = 32 << 20


def sum_over(axis: Axis, gradients: Iterable[Tensor], scale: float = 1.0) -> None:
    """Replace each gradient with its scaled sum over the axis, in a few large messages."""
    if axis.size == 1:
        return
    for bucket in _buckets(gradients):
        total = axis.sum(torch.cat([gradient.flatten() for gradient in bucket]))
        for gradient, part in zip(bucket, total.split([gradient.numel() for gradient in bucket]), strict=True):
            torch.mul(part.view_as(gradient), scale, out=gradient)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
