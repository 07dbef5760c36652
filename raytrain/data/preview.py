"""`raytrain preview`: the samples and labels that a model would be trained on."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raytrain.config.plan import DataSummary
from raytrain.config.schema.experiment import Experiment
from raytrain.core.usercode import working_in
from raytrain.data.batches import Batches
from raytrain.data.corpus import Corpus, corpora_of
from raytrain.data.kinds.base import Span
from raytrain.data.sources import kind_of

_BINS = 8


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
    counts = [asdict(corpus.counts) for corpus in _corpora(data)]
    totals = {
        key: sum(one[key] for one in counts)
        for key in ("documents", "tokens", "trained_tokens", "cut", "dropped", "unlearned", "skipped")
    }
    totals |= {key: [row for one in counts for row in one[key]] for key in ("faults", "cut_rows", "dropped_rows")}
    return (
        totals
        | {key: getattr(data, key) for key in ("train_samples", "val_samples", "vocab_size", "tokenizer")}
        | {"labels": data.head.get("labels"), **({"train_samples": None} if data.is_stream else {})}
    )


def preview(experiment: Experiment, data: DataSummary, count: int) -> Preview:
    kind, size = kind_of(experiment), experiment.train.global_batch_size
    with working_in(experiment.working_dir):
        source = kind.open(data)
        places = (divmod(position, size) for position in range(count))
        samples = kind.spans((Batches(source, experiment, row, size).train(step + 1) for step, row in places), data)
    lengths = [corpus.lengths() for corpus in _corpora(data) if data.vocab_size]
    return Preview(samples, _histogram(np.concatenate(lengths)) if lengths else [])


def _corpora(data: DataSummary) -> list[Corpus]:
    """Those that hold whole sources of text or images."""
    return corpora_of(part for part in data.parts if not part.stream and (data.vocab_size or data.head))


def _histogram(lengths: Any) -> list[Bin]:
    """Bins grow with the length where lengths differ widely, as those of documents do."""
    shortest, beyond = max(int(lengths.min()), 1), int(lengths.max()) + 1
    spacing = np.geomspace if beyond > 100 * shortest else np.linspace
    edges = np.unique(spacing(shortest, beyond, _BINS + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    return [
        Bin(int(low), int(high) - 1, int(count)) for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
