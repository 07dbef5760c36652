"""Packing a microbatch's rows into one, in which the rows of a sample share what they begin with."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.tensors.batch import IGNORE, PAST_THE_END, Batch

_ROUNDING = 16


def with_shared_prompts(microbatches: Sequence[Batch], *, of_one_shape: bool) -> list[Batch]:
    """The labelled tokens keep their order, row after row. A pipeline needs microbatches `of_one_shape`."""
    packs = list(map(_pack, microbatches))
    longest = max(len(places) for places, _ in packs)
    unit = max(1 << max(longest.bit_length() - 3, 0), _ROUNDING)  # a pipeline pays for each new length
    slots = max(len(documents) for _, documents in packs) + 1

    def packed(batch: Batch, places: Tensor, documents: list[tuple[int, int]]) -> Batch:
        padding = -len(places) % _ROUNDING
        if of_one_shape:
            padding = longest + -longest % unit - len(places)
        places, width = places.to(batch.target.device), batch.target.size(1)
        documents = [*documents, (len(places), -1), *[(PAST_THE_END, -1)] * slots][:slots]

        def row(values: Tensor, filler: int) -> Tensor:
            return F.pad(values, (0, padding), value=filler)[None]

        inputs = {
            "input_ids": row(batch.kwargs["input_ids"].flatten()[places], 0),
            "position_ids": row(places % width, 0),
        }
        lines = torch.tensor(documents, device=places.device).T[None].contiguous()
        labels = row(batch.target.flatten()[places], IGNORE)
        return replace(batch, size=1, rows_per_sample=1, kwargs=inputs, target=labels, documents=lines)

    return [packed(batch, *pack) for batch, pack in zip(microbatches, packs, strict=True)]


def _pack(batch: Batch) -> tuple[Tensor, list[tuple[int, int]]]:
    """The places of the tokens to keep, and for each document its start and the document that it continues."""
    has_label, each = (batch.target != IGNORE).cpu(), batch.rows_per_sample
    width = has_label.size(1)
    firsts, ends = has_label.int().argmax(1).tolist(), (width - has_label.flip(1).int().argmax(1)).tolist()
    spans: list[range] = []
    documents, length = list[tuple[int, int]](), 0
    for first in range(0, batch.row_count, each):
        # The prompt's last token predicts each answer's first, so each has its own copy of that.
        shared = min(firsts[first + 1 : first + each], default=0)
        prefix = len(documents) if shared else -1
        own = [(range(row * width + shared, row * width + ends[row]), prefix) for row in range(first, first + each)]
        for span, continues in [(range(first * width, first * width + shared), -1)] * bool(shared) + own:
            documents.append((length, continues))
            spans.append(span)
            length += len(span)
    return torch.cat([torch.arange(span.start, span.stop) for span in spans]), documents
