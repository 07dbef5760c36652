"""`prompts` data. A prompt is one sample, with a row for each of its completions."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import PromptData
from raytrain.config.schema.loss import Grpo
from raytrain.data.corpus import corpora_of
from raytrain.data.kinds.base import Span
from raytrain.data.kinds.records import RecordKind
from raytrain.data.reading.examples import TextRow, prompt_of
from raytrain.data.reading.fields import Columns
from raytrain.data.samples import SampleSource, answers_batch
from raytrain.data.text.records import PromptEncoder, Record
from raytrain.data.text.tokenizers import TokenizerFiles
from raytrain.tensors.batch import Batch


class PromptKind(RecordKind[PromptData]):
    @property
    def _loss(self) -> Grpo:
        assert isinstance(self.experiment.loss, Grpo)
        return self.experiment.loss

    def meaning(self, row: Any, columns: Columns) -> TextRow:
        return prompt_of(row, columns, as_chat=bool(self.config.chat_template))

    def encoder(self, files: TokenizerFiles) -> PromptEncoder:
        return PromptEncoder(files, self.config.seq_len)

    def open(self, prepared: DataSummary) -> SampleSource:
        """A row has None for a column that only other rows have, as in a table."""
        notes = (note for corpus in corpora_of(prepared.parts) for note in corpus.notes())
        absent = {name: None for note in notes for name in note["columns"]}

        def filled(record: Record) -> Record:
            return record._replace(note=record.note | {"columns": absent | record.note["columns"]})

        collate = partial(self.collate, prepared)
        return replace(super().open(prepared), collate=lambda records: collate(list(map(filled, records))))

    def collate(self, prepared: DataSummary, records: list[Record]) -> Batch:
        """Zeros stand for the longest completions that the model may write, so that a plan has room for them."""
        each, most = self._loss.num_generations, self.config.seq_len
        records = [record for record in records for _ in range(each)]
        rows = [((prompt + [0] * self._loss.max_new_tokens)[:most], len(prompt)) for (prompt,), *_ in records]
        return answers_batch(rows, each, most, notes=[record.note for record in records])

    def sample_lengths(self, source: SampleSource) -> tuple[int, int]:
        mean, longest = (
            min(one + self._loss.max_new_tokens, self.config.seq_len) for one in super().sample_lengths(source)
        )
        return mean * self._loss.num_generations, longest

    def spans(self, samples: Iterable[Batch], prepared: DataSummary) -> list[list[Span]]:
        written = Span(f"{self._loss.num_generations} completions of the model's own", True)
        return [[prompt, written] for prompt, *_ in super().spans(samples, prepared)]
