"""`classification` data: a text or two, with a class, several classes or a number."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import ClassificationData
from raytrain.data import labels
from raytrain.data.corpus import Corpus
from raytrain.data.kinds.base import Span
from raytrain.data.kinds.records import RecordKind
from raytrain.data.model_settings import model_setting
from raytrain.data.reading.examples import TextRow, labelled_text_of
from raytrain.data.reading.fields import Columns
from raytrain.data.samples import masked_inputs, stacked
from raytrain.data.text.records import ClassificationEncoder, Record
from raytrain.data.text.tokenizers import TokenizerFiles
from raytrain.data.tokenizing import Means
from raytrain.tensors.batch import Batch


class ClassificationKind(RecordKind[ClassificationData]):
    def prepare(self, means: Means) -> DataSummary:
        return labels.with_labels(self.experiment, self.config, super().prepare(means))

    def meaning(self, row: Any, columns: Columns) -> TextRow:
        return labelled_text_of(row, columns, separator=self.config.label_separator)

    def encoder(self, files: TokenizerFiles) -> ClassificationEncoder:
        has_token_types = (model_setting(self.experiment, "type_vocab_size") or 0) > 1
        return ClassificationEncoder(files, self.config.seq_len, has_token_types)

    def collate(self, prepared: DataSummary, records: list[Record]) -> Batch:
        targets = torch.stack(list(map(labels.Targets(prepared.head), (record.note["label"] for record in records))))
        return Batch(len(records), (), inputs_of(records, prepared.head["pad_token_id"], self.config.seq_len), targets)

    def spans(self, samples: Iterable[Batch], prepared: DataSummary) -> list[list[Span]]:
        shown = zip(batches := list(samples), super().spans(batches, prepared), strict=True)
        return [
            [Span(f"{text.text}\n", False), Span(labels.in_words(one.target[0], prepared.head), True)]
            for one, (_, text) in shown
        ]

    def _reading(self) -> object:
        return self.config.label_separator

    def _held_out(self, corpus: Corpus, prepared: DataSummary) -> NDArray[np.bool_]:
        return labels.held_out(labels.labels_in(corpus), prepared.head, self.config.val_fraction)


def inputs_of(records: list[Record], pad: int, most: int) -> dict[str, torch.Tensor]:
    inputs = masked_inputs([record.sequences[0] for record in records], pad, most)
    if not any("token_types" in record.note for record in records):
        return inputs
    types = [record.note.get("token_types", [0] * len(record.sequences[0])) for record in records]
    return inputs | {"token_type_ids": stacked(types, 0, most)}
