"""What a model would be trained on."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from raytrain.config.plan import DataSummary
from raytrain.config.schema.experiment import Experiment
from raytrain.core.batch import IGNORE, Batch, map_tensors
from raytrain.core.storage import Location
from raytrain.core.usercode import working_in
from raytrain.data.batches import Batches
from raytrain.data.corpus import corpora_of
from raytrain.data.sources import open_source
from raytrain.data.text.tokenizers import Tokenizer, read_tokenizer

_BINS = 8


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class Bin:
    shortest: int
    longest: int
    count: int


@dataclass(frozen=True)
class Preview:
    samples: list[list[Span]]
    """The first that training takes."""
    lengths: list[Bin]
    """Of the documents or conversations, in tokens."""


def counts_of(data: DataSummary) -> dict[str, Any]:
    counts = [asdict(corpus.counts) for corpus in corpora_of(data.parts)]
    totals = {
        key: sum(one[key] for one in counts)
        for key in ("documents", "tokens", "trained_tokens", "cut", "dropped", "skipped")
    }
    totals["faults"] = [fault for one in counts for fault in one["faults"]]
    return totals | {key: getattr(data, key) for key in ("train_samples", "val_samples", "vocab_size", "tokenizer")}


def preview(experiment: Experiment, data: DataSummary, count: int) -> Preview:
    tokenizer = read_tokenizer(Location(data.tokenizer)) if data.tokenizer else None
    size, samples = experiment.train.global_batch_size, []
    with working_in(experiment.working_dir):
        source = open_source(experiment, data)
        for step, row in (divmod(position, size) for position in range(count)):
            sample = Batches(source, experiment, row, size).train(step + 1)
            samples.append(list(_spans(sample, tokenizer, data)))
    lengths = [corpus.lengths() for corpus in corpora_of(data.parts)]
    return Preview(samples, _histogram(np.concatenate(lengths)) if lengths else [])


def _spans(sample: Batch, tokenizer: Tokenizer | None, data: DataSummary) -> Iterator[Span]:
    if not data.parts:
        inputs, target = map_tensors(
            lambda tensor: tensor[0], ((*sample.args, *([sample.kwargs] * bool(sample.kwargs))), sample.target)
        )
        yield from (Span(f"{', '.join(map(str, inputs))}\n", False), Span(str(target), True))
        return
    for trained, group in groupby(_marked_tokens(sample, data), key=lambda marked: marked[1]):
        tokens = [token for token, _ in group]
        yield Span(tokenizer.decode(tokens) if tokenizer else " ".join(map(str, tokens)) + " ", trained)


def _marked_tokens(sample: Batch, data: DataSummary) -> Iterator[tuple[int, bool]]:
    inputs, labels = sample.input_tensors()[0][0].tolist(), sample.target[0].tolist()
    if data.for_encoder_decoder:
        yield from ((token, False) for token in inputs[: int(sample.kwargs["attention_mask"].sum())])
        yield from ((label, True) for label in labels if label != IGNORE)
        return
    labels = labels[: max(place for place, label in enumerate(labels) if label != IGNORE) + 1]  # the rest is padding
    positions = sample.kwargs["position_ids"][0].tolist() if "position_ids" in sample.kwargs else range(len(inputs))
    for place, label in enumerate(labels):
        if positions[place] == 0:
            yield inputs[place], False
        if label != IGNORE:
            yield label, True
        elif positions[place + 1]:
            yield inputs[place + 1], False


def _histogram(lengths: Any) -> list[Bin]:
    """Bins grow with the length where lengths differ widely, as those of documents do."""
    shortest, beyond = max(int(lengths.min()), 1), int(lengths.max()) + 1
    spacing = np.geomspace if beyond > 100 * shortest else np.linspace
    edges = np.unique(spacing(shortest, beyond, _BINS + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    return [
        Bin(int(low), int(high) - 1, int(count)) for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
