"""Cutting a corpus into samples, and into training and validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from raytrain.data.corpus import Corpus
from raytrain.data.text.records import Record
from raytrain.tensors.batch import IGNORE, Batch

Sample = dict[str, Tensor]
_PADDED_TO_MULTIPLES_OF = 16
"""A pipeline and a compiler each have work to do for every new length."""


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class SampleSource:
    train: Sequence[Samples]
    """Each part of the mix."""
    val: Samples
    weights: Sequence[float] = (1.0,)
    length_at: Callable[[int], int] | None = None
    """The length to which a step's sequences are cut."""
    collate: Callable[[list[Any]], Any] | None = None


@dataclass(frozen=True)
class Windows:
    """Consecutive stretches of tokens, each with the tokens that follow as its target."""

    corpus: Corpus
    span: range
    length: int
    pads_the_last: bool

    def __len__(self) -> int:
        targets = max(len(self.span) - 1, 0)
        return -(-targets // self.length) if self.pads_the_last else targets // self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.span.start + index * self.length
        window = self.corpus.tokens.read(start, min(start + self.length + 1, self.span.stop))
        inputs, targets = np.zeros(self.length, np.int64), np.full(self.length, IGNORE, np.int64)
        inputs[: len(window) - 1], targets[: len(window) - 1] = window[:-1], window[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def validation_start(corpus: Corpus, fraction: float, tolerance: float) -> int:
    """The nearest start of a document, unless that would change the share by more than the factor `tolerance`."""
    total = len(corpus.tokens)
    exact = int(total * (1 - fraction))
    least = (total - exact) / tolerance
    most = min((total - exact) * tolerance, max(total / 2, total - exact))
    near = [end for end in corpus.ends_around(exact) if least <= total - end <= most]
    return min(near, key=lambda end: abs(end - exact), default=exact)


def held_out_rows(count: int, fraction: float) -> NDArray[np.bool_]:
    """Evenly spread, since files are often sorted. The second is the first, so that even two rows give one."""
    passed = np.ceil(np.arange(count) * fraction - 1e-9)
    return np.diff(passed, prepend=0) > 0


@dataclass(frozen=True)
class Conversations:
    corpus: Corpus
    rows: NDArray[np.intp]
    for_encoder_decoder: bool

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row, ends = int(self.rows[index]), self.corpus.ends
        span = int(ends[row - 1]) if row else 0, int(ends[row])
        tokens = torch.from_numpy(self.corpus.tokens.read(*span).astype(np.int64))
        trained = torch.from_numpy(self.corpus.trained.read(*span))
        if self.for_encoder_decoder:
            return {
                "input_ids": (read := tokens[~trained]),
                "attention_mask": torch.ones_like(read),
                "labels": tokens[trained],
            }
        return {"input_ids": tokens[:-1], "labels": tokens[1:].where(trained[1:], IGNORE)}

    def lengths(self) -> NDArray[np.int64]:
        return self.corpus.lengths()[self.rows] - 1


class Packs:
    """As many consecutive conversations as fit. Each counts its positions from 0, which keeps them apart."""

    def __init__(self, conversations: Conversations, length: int) -> None:
        self._conversations, self._length = conversations, length
        filled, self._starts = np.cumsum([0, *conversations.lengths()]), [0]
        while self._starts[-1] < len(conversations):
            self._starts.append(int(np.searchsorted(filled, filled[self._starts[-1]] + length, side="right")) - 1)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Sample:
        packed = [self._conversations[row] for row in range(*self._starts[index : index + 2])]
        joined = {key: torch.cat([sample[key] for sample in packed]) for key in ("input_ids", "labels")}
        joined["position_ids"] = torch.cat([torch.arange(len(sample["labels"])) for sample in packed])
        return {key: _padded(key, row, self._length) for key, row in joined.items()}


@dataclass(frozen=True)
class Records:
    corpus: Corpus
    rows: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Record:
        note, tokens = self.corpus.note(row := int(self.rows[index])), iter(self.corpus.document(row).tolist())
        return Record([list(islice(tokens, length)) for length in note["lengths"]], note)


def stacked(rows: Sequence[Sequence[int]], filler: int, most: int) -> Tensor:
    """Padded on the right."""
    length = min(-(-max(map(len, rows)) // _PADDED_TO_MULTIPLES_OF) * _PADDED_TO_MULTIPLES_OF, most)
    return torch.tensor([[*row, *[filler] * (length - len(row))] for row in rows])


def answers_batch(rows: Sequence[tuple[Sequence[int], int]], each: int, most: int, **extras: Any) -> Batch:
    """Takes each row's tokens, and where its answer starts. `each` of them are a sample."""
    inputs = {"input_ids": stacked([tokens[:-1] for tokens, _ in rows], 0, most)}
    labels = stacked([[*[IGNORE] * (start - 1), *tokens[start:]] for tokens, start in rows], IGNORE, most)
    return Batch(len(rows) // each, (), inputs, labels, rows_per_sample=each, extras=extras)


def masked_inputs(rows: Sequence[Sequence[int]], pad: int, most: int) -> dict[str, Tensor]:
    return {"input_ids": stacked(rows, pad, most), "attention_mask": stacked([[1] * len(row) for row in rows], 0, most)}


def padded(samples: Sequence[Sample], most: int) -> Sample:
    """On the right, where a causal model needs no mask: no token sees what follows it."""

    def of_all(key: str) -> Tensor:
        longest = max(len(sample[key]) for sample in samples)
        length = min(-(-longest // _PADDED_TO_MULTIPLES_OF) * _PADDED_TO_MULTIPLES_OF, most)
        return torch.stack([_padded(key, sample[key], length) for sample in samples])

    return {key: of_all(key) for key in samples[0]}


def _padded(key: str, row: Tensor, length: int) -> Tensor:
    return F.pad(row, (0, length - len(row)), value=IGNORE if key == "labels" else 0)


@dataclass(frozen=True)
class Joined:
    parts: Sequence[Any]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, index: int) -> Any:
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)
        raise IndexError(index)
