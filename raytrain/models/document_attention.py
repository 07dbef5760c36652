"""Causal attention within each document of a packed row, at a cost that follows the documents' lengths."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from raytrain.tensors import devices
from raytrain.tensors.model_spec import AROUND_ATTENTION


def attention_of(layer: nn.Module) -> Callable[..., Tensor]:
    """`document_attention`, within whatever context parallelism has put around it."""
    around = getattr(layer, AROUND_ATTENTION, None)
    return document_attention if around is None else partial(around, document_attention)


def document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor,
    *,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Takes rows x heads x tokens x features, and gives rows x tokens x heads x features.

    `documents` are as in `Batch`. With a `window`, a token sees at most that many, itself among them.
    """
    rows, _, length, _ = query.shape
    documents, prefixes = documents.unbind(1) if documents.ndim == 3 else (documents, None)
    if dropout:  # exact dropout numbers its masks by the places in a row, and the variable-length kernel has none
        mask = document_mask(documents, length, window)
        return masked_attention(query, key, value, mask, scale=scale, dropout=dropout).transpose(1, 2)
    dtype = devices.compute_dtype(query)
    query, key, value = (one.transpose(1, 2).flatten(0, 1).to(dtype) for one in (query, key, value))
    starts = documents.clamp(max=length) + length * torch.arange(rows, device=documents.device)[:, None]
    bounds = F.pad(starts.flatten(), (0, 1), value=rows * length).int()
    if prefixes is None and devices.has_varlen_attention(query, value):
        reach = (window - 1 if window else -1, 0)
        mixed = varlen_attn(
            query, key, value, bounds, bounds, length, length, scale=scale, window_size=reach, enable_gqa=True
        )
    else:
        mixed = _one_by_one(query, key, value, bounds, prefixes, length, window, scale)
    assert isinstance(mixed, Tensor)
    # Exact dropout numbers a block's draws, and counts attention as one, whether or not that drops anything.
    return F.dropout(torch.unflatten(mixed, 0, (rows, length)), 0.0)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *, scale: float | None = None, dropout: float = 0.0
) -> Tensor:
    key, value = _ungrouped(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout, scale=scale)


def document_mask(documents: Tensor, length: int, window: int | None = None) -> Tensor:
    """Rows x 1 x tokens x tokens: whether the one token sees the other."""
    places = torch.arange(length, device=documents.device)
    numbers = (documents[:, None, :] <= places[:, None]).sum(-1)
    return (numbers[:, None, :, None] == numbers[:, None, None, :]) & _band(places, places, window or length)


def _band(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    distances = queries[:, None] - keys
    return (distances >= 0) & (distances < window)


def _ungrouped(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """With grouped queries and anything but flash attention, most GPUs fall back on writing all the scores out."""
    return [one.repeat_interleave(n, 1) if (n := query.size(1) // one.size(1)) > 1 else one for one in shared]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    prefixes: Tensor | None,
    length: int,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Fake tensors have no bounds to read. They count as the costliest case, in which each row is one document."""
    is_fake = bounds.untyped_storage().device.type == "meta"
    sizes = [stop - start for start, stop in pairwise(range(0, len(query) + 1, length) if is_fake else bounds.tolist())]
    queries, keys, values = (one.split(sizes) for one in (query, key, value))
    continued = [-1] * len(sizes) if prefixes is None or is_fake else prefixes[0].tolist()  # such a batch has one row
    mixed = []
    for number, (size, prefix) in enumerate(zip(sizes, continued, strict=True)):
        if not size:
            continue
        reached = (one[number] if prefix < 0 else torch.cat([one[prefix], one[number]]) for one in (keys, values))
        document = [queries[number], *reached]
        dtype = devices.attention_dtype(query, size)
        by_heads = [one.to(dtype).transpose(0, 1)[None] for one in document]
        with torch.autocast(query.device.type, enabled=False):
            mixed += _within_document(*by_heads, window=window, scale=scale)
    return torch.cat([part[0].transpose(0, 1).to(query.dtype) for part in mixed])


def _within_document(
    query: Tensor, key: Tensor, value: Tensor, *, window: int | None, scale: float | None
) -> list[Tensor]:
    """A window's worth of queries at a time, each with the keys that it can reach. A prefix has keys alone."""
    # Exact dropout counts the calls of `F`'s function, whose number must not depend on a microbatch's documents.
    attend = torch.ops.aten.scaled_dot_product_attention
    if query.is_cuda:
        key, value = _ungrouped(query, key, value)
    length, mixed = key.size(2), []
    window, prefix = window or length, length - query.size(2)
    for start in range(prefix, length, window):
        queries, keys = slice(start, start + window), slice(max(start - window + 1, 0), start + window)
        places = torch.arange(length, device=query.device) if start else None
        mask = None if places is None else _band(places[queries], places[keys], window)
        reached = query[:, :, start - prefix : start - prefix + window], key[:, :, keys], value[:, :, keys]
        mixed.append(attend(*reached, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda))
    return mixed
