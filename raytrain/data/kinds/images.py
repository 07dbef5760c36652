"""`images` data. The cache holds each file's bytes as a document, so workers need not reach the files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, PreparedPart
from raytrain.config.schema.data import ImageData
from raytrain.config.schema.model import FromHub
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository
from raytrain.data import images, labels
from raytrain.data.cache import Cache
from raytrain.data.corpus import Corpus, CorpusWriter, cached_corpus, corpora_of
from raytrain.data.inputs import Input, Inputs
from raytrain.data.kinds.base import NOTHING_PREPARED, DataKind, Span
from raytrain.data.kinds.files import warnings_of
from raytrain.data.model_settings import model_setting
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.image_files import ImageRow, are_tables, images_in_folders, images_in_tables
from raytrain.data.reading.rows import BadRow
from raytrain.data.samples import Joined, SampleSource
from raytrain.data.text.tokenizers import Tokenizer
from raytrain.data.tokenizing import Means
from raytrain.storage.digests import digest_of, stamp_of
from raytrain.storage.location import Location
from raytrain.tensors.batch import Batch

_USUAL_SIZE, _IMAGES_AT_ONCE = 224, 64


class ImageKind(DataKind[ImageData]):
    blamed_key = "data.path"

    def prepare(self, means: Means) -> DataSummary:
        data = labels.with_labels(self.experiment, self.config, self.tokenize(means, None, for_encoder_decoder=False))
        return replace(data, processor_configs=self._processor_configs())

    def tokenize(
        self, means: Means, tokenizer: Tokenizer | None, *, for_encoder_decoder: bool, validation_only: bool = False
    ) -> DataSummary:
        cache = Cache(Location(self.experiment.storage))
        inputs = Inputs(self.experiment, self.config, cache, None, validation_only=validation_only)
        entry = partial(self._entry, cache, means)
        parts = tuple(
            PreparedPart(entry(train), entry(val) if val else None, train.part.weight) for train, val in inputs.parts
        )
        corpora, are_named = corpora_of(parts), [bool(part.val) for part in parts]
        return replace(
            NOTHING_PREPARED,
            fingerprint=digest_of([corpus.fingerprint for corpus in corpora], are_named),
            val_fingerprint=digest_of([Corpus(part.val or part.train).fingerprint for part in parts], are_named),
            parts=parts,
            warnings=(*inputs.warnings, *warnings_of(self.config, corpora)),
        )

    def open(self, prepared: DataSummary) -> SampleSource:
        config, targets = self.config, labels.Targets(prepared.head)
        changes = [images.AUGMENTATIONS[name] for name in config.augment]
        changes += [usercode.resolve(config.transform)] if config.transform else []
        samples = partial(LabelledImages, images.preprocessing(prepared.processor_configs), targets)
        train, val = [], []
        for part in prepared.parts:
            corpus, other = Corpus(part.train), Corpus(part.val or part.train)
            held_out = labels.held_out(labels.labels_in(corpus), prepared.head, 0 if part.val else config.val_fraction)
            train.append(samples(corpus, np.flatnonzero(~held_out), changes))
            val.append(samples(other, np.arange(len(other.ends)) if part.val else np.flatnonzero(held_out)))
        return SampleSource(train, Joined(val), [part.weight for part in prepared.parts])

    def spans(self, samples: Iterable[Batch], prepared: DataSummary) -> list[list[Span]]:
        return [
            [
                Span(f"pixels {list(one.kwargs['pixel_values'].shape[1:])}\n", False),
                Span(labels.in_words(one.target[0], prepared.head), True),
            ]
            for one in samples
        ]

    def _processor_configs(self) -> dict[str, Any]:
        model = self.experiment.model
        name = getattr(model, "pretrained", None)
        if isinstance(model, FromHub) and name and (own := Repository(name, model.revision).processor_configs()):
            with blaming(self.experiment, "data.image_size"):
                if self.config.image_size:
                    raise InputError(f"{name} brings its own preprocessing, with a size. Remove this.")
            return own | {"config.json": {"model_type": model_setting(self.experiment, "model_type")}}
        side = self.config.image_size or model_setting(self.experiment, "image_size") or _USUAL_SIZE
        size = dict(zip(("height", "width"), [side, side] if isinstance(side, int) else side, strict=True))
        return {"preprocessor_config.json": {"image_processor_type": "ViTImageProcessor", "size": size}}

    def _entry(self, cache: Cache, means: Means, one: Input) -> str:
        """A table's images are not among its files, so their stamps say whether the entry still holds."""
        with blaming(self.experiment, one.key):
            rows = self._rows(one, self._reader(one))
            listed = [(row.label, isinstance(row.source, bytes) or stamp_of(row.source)) for row in rows]
            return cached_corpus(
                cache, digest_of(one.content, listed), np.uint8, partial(self._fill, one, means, len(listed))
            )

    def _reader(self, one: Input) -> Reader:
        return Reader(one.files, one.part, self.config.on_bad_row == "skip")

    def _rows(self, one: Input, reader: Reader) -> Iterator[ImageRow]:
        if are_tables(one.files, one.part):
            return images_in_tables(reader, self.config.label_separator)
        named = (one.part.path, one.part.val_path)
        roots = [path for paths in named for path in ([paths] if isinstance(paths, str) else paths or ())]
        return images_in_folders(reader, sorted(roots, key=len, reverse=True))

    def _fill(self, one: Input, means: Means, count: int, writer: CorpusWriter) -> None:
        reader = self._reader(one)
        rows = self._rows(one, reader)
        with one.unchanged(), means.progress("checking images", count) as on_done, ThreadPoolExecutor() as threads:
            while some := list(islice(rows, _IMAGES_AT_ONCE)):
                for row, content in zip(some, threads.map(_checked, some), strict=True):
                    if isinstance(content, BadRow):
                        reader.pass_over(row.where, str(content))
                    else:
                        writer.add(np.frombuffer(content, np.uint8), [len(content)])
                        writer.add_notes([{"label": row.label}])
                on_done(len(some))
        writer.counts.skipped, writer.counts.faults = reader.skipped, reader.faults
        if not writer.counts.documents:
            raise InputError("it holds no image. Name a folder with a folder for each class, or a table.")


def _checked(row: ImageRow) -> bytes | BadRow:
    try:
        images.decoded(content := row.content())
    except BadRow as fault:
        return fault
    return content


@dataclass(frozen=True)
class LabelledImages:
    preprocess: Callable[[Any], Tensor]
    targets: labels.Targets
    corpus: Corpus
    rows: NDArray[np.intp]
    changes: Sequence[images.Change] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image = images.decoded(self.corpus.document(row := int(self.rows[index])).tobytes())
        for change in self.changes:
            image = change(image)
        return {"pixel_values": self.preprocess(image), "labels": self.targets(self.corpus.note(row)["label"])}
