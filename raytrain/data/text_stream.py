"""Tokenizing a corpus as it is trained on. Its files are cut into spans, which an epoch takes in its own order."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.core.errors import InputError, TransientError
from raytrain.data.order import SampleOrder
from raytrain.data.reading.finding import size_of
from raytrain.data.reading.spans import lines_before, part_of, splittable_format
from raytrain.data.reading.streams import Stream
from raytrain.data.tasks import Task, Tokenize
from raytrain.data.text.encoding import Encoded
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location

log = logging.getLogger(__name__)

# These decide a run's samples, and what its checkpoints' cursors mean.
_SPAN_BYTES = {"text": 1 << 20, "jsonl": 1 << 20, "parquet": 8 << 20}
_FIRST_BUFFER_TOKENS, _MOST_BUFFER_TOKENS = 1 << 17, 1 << 22
_END_TOKENS, _END_SPANS, _END_CHUNKS = 1 << 20, 256, 4
_PROBES, _PROBE_BYTES = 16, 4096


class Spans:
    """They follow from the files' sizes alone."""

    def __init__(self, sizes: Mapping[Location, int], tokenize: Tokenize) -> None:
        self._files, self._sizes, self._tokenize = list(sizes), list(sizes.values()), tokenize
        self._lengths = [_SPAN_BYTES.get(splittable_format(file, tokenize.origin) or "") for file in sizes]
        counts = (-(-size // length) if length else 1 for size, length in zip(self._sizes, self._lengths, strict=True))
        self._firsts = list(accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def chunks(self, span: int, first: int = 0) -> Iterator[Encoded]:
        number = bisect_right(self._firsts, span) - 1
        file, length, place = self._files[number], self._lengths[number], span - self._firsts[number]
        if (size := size_of(file)) != self._sizes[number]:
            raise TransientError(f"{file} has changed while it was being streamed. Restore it, and submit again.")
        own = range(place * length, (place + 1) * length) if length and size > length else None
        for encoded in self._tokenize(Task([file], own), first):
            if encoded.refusal:
                part = own and part_of(Stream(file), splittable_format(file, self._tokenize.origin) or "", own)
                lines = lines_before(file, part.span) if part and part.content and part.span else 0
                raise InputError(encoded.renumbered(file, lines).refusal)
            for fault in encoded.faults:
                log.warning("skipped%s: %s", f", with lines counted after byte {own.start:,}" if own else "", fault)
            if encoded.tokens:
                yield encoded

    def end(self) -> dict[tuple[int, int], Encoded]:
        """Its last chunks, by their span and their place in that. Of a long last span it takes the first few."""
        found: dict[tuple[int, int], Encoded] = {}
        for span in islice(reversed(range(len(self))), _END_SPANS):
            own = {(span, place): one for place, one in enumerate(islice(self.chunks(span), _END_CHUNKS))}
            is_long = len(own) == _END_CHUNKS
            found = found if found and is_long else own | found
            if is_long or sum(len(one.tokens[0]) for one in found.values()) >= _END_TOKENS:
                break
        return found

    def fingerprint(self) -> str:
        """From every file's size, and a few evenly spread bytes."""
        starts, probes = list(accumulate(self._sizes, initial=0)), []
        for place in range(0, starts[-1], -(-starts[-1] // _PROBES) or 1):
            offset = place - starts[number := bisect_right(starts, place) - 1]
            probes.append(self._files[number].read_spans([range(offset, offset + _PROBE_BYTES)])[0].hex())
        return digest_of(self._sizes, probes, [self._tokenize.origin.columns, self._tokenize.origin.format])


@dataclass(frozen=True)
class TextBuffers:
    spans: Spans
    kept: Mapping[tuple[int, int], int]
    length: int
    order: SampleOrder

    def __call__(self, number: int, place: Any) -> Iterator[tuple[Any, Any]]:
        """A place is a span's position among all epochs', a chunk of it, and the tokens that no window has had.

        Buffers grow, so that the first step waits for little.
        """
        position, chunk, rest = place or (0, 0, [])
        tokens, is_barren = [np.array(rest, np.int32)], place is None
        for at, following, own in self._chunks(position, chunk):
            tokens.append(own)
            total, ends_epoch = sum(map(len, tokens)), following == 0 and at % len(self.spans) == 0
            wanted = min(_FIRST_BUFFER_TOKENS << min(number, 32), _MOST_BUFFER_TOKENS) if self.order.shuffle else 0
            if total > self.length and (ends_epoch or total >= wanted):
                windows = _Windows(np.concatenate(tokens, dtype=np.int32, casting="unsafe"), self.length)
                tokens = [] if ends_epoch else [windows.tokens[len(windows) * self.length :]]
                yield windows, [at, following, tokens[0].tolist() if tokens else []]
                number, is_barren = number + 1, False
            elif ends_epoch and is_barren:
                raise InputError(f"the stream has too few tokens for one sample of {self.length:,}. Give more.")
            elif ends_epoch:
                tokens = []

    def _chunks(self, start: int, first: int) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Each after the position and the chunk that follow it. An empty one ends each span."""
        for position in count(start):
            span, first = self.order[position], first if position == start else 0
            for place, encoded in enumerate(self.spans.chunks(span, first), start=first):
                yield position, place + 1, encoded.tokens[0][: self.kept.get((span, place))]
            yield position + 1, 0, np.zeros(0, np.int32)


@dataclass(frozen=True)
class _Windows:
    tokens: NDArray[np.int32]
    length: int

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = torch.from_numpy(self.tokens[index * self.length :][: self.length + 1].astype(np.int64))
        return window[:-1], window[1:]
