"""The base class of the kinds of data whose rows are records: a few sequences of tokens, and a note."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raytrain.config.plan import DataSummary, PreparedPart
from raytrain.config.schema.data import Examples, Templated
from raytrain.core.errors import InputError
from raytrain.data.corpus import Corpus
from raytrain.data.inputs import Input
from raytrain.data.kinds.base import Span
from raytrain.data.kinds.files import FileKind, templated
from raytrain.data.outline import StandIn
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.examples import TextRow
from raytrain.data.reading.fields import Columns
from raytrain.data.samples import Records, Samples, SampleSource, held_out_rows
from raytrain.data.text.records import Record, RecordEncoder
from raytrain.data.text.tokenizers import FastTokenizer, Tokenizer, TokenizerFiles, read_tokenizer
from raytrain.data.tokenizing import Means, Tokenizing
from raytrain.storage.location import Location
from raytrain.tensors.batch import IGNORE, Batch

Config = TypeVar("Config", bound=Examples)


class RecordKind(FileKind[Config]):
    @abstractmethod
    def meaning(self, row: Any, columns: Columns) -> TextRow:
        """Raises `BadRow`."""

    @abstractmethod
    def encoder(self, files: TokenizerFiles) -> RecordEncoder: ...

    @abstractmethod
    def collate(self, prepared: DataSummary, records: list[Record]) -> Batch:
        """Of a whole global batch."""

    def tokenize(self, means: Means, tokenizer: Tokenizer | None, **options: bool) -> DataSummary:
        data = super().tokenize(means, tokenizer, **options)
        is_chat = Corpus(data.parts[0].train).note(0).get("is_chat", False)
        head = {"pad_token_id": _tokenizer_of(data).pad} if self.experiment.task != "causal" else {}
        return replace(data, is_chat=is_chat, head=head)

    def open(self, prepared: DataSummary) -> SampleSource:
        return replace(super().open(prepared), collate=partial(self.collate, prepared))

    def check_sizes(self, prepared: DataSummary, source: SampleSource) -> None:
        if self.config.val_fraction and not len(source.val):
            raise InputError("there are too few rows to hold any out. Give more, or set data.val_fraction to 0.")

    def sample_lengths(self, source: SampleSource) -> tuple[int, int]:
        """The mean of a whole sample, and the longest of its rows."""
        corpora = [part.corpus for part in source.train if isinstance(part, Records)]
        longest = max(max(note["lengths"]) for corpus in corpora for note in corpus.notes())
        return round(np.mean([corpus.lengths().mean() for corpus in corpora])), longest

    def stand_in(self) -> StandIn | None:
        """Random tokens cannot stand for these."""
        return None

    def spans(self, samples: Iterable[Batch], prepared: DataSummary) -> list[list[Span]]:
        decode = _tokenizer_of(prepared).decode

        def of_rows(sample: Batch) -> Iterator[Span]:
            for row, tokens in enumerate(sample.kwargs["input_ids"]):
                title = "\n" * bool(row) + self._title(sample, row)
                if (mask := sample.kwargs.get("attention_mask")) is not None:
                    yield from [Span(title, False), Span(decode(tokens[mask[row] > 0].tolist()), True)]
                else:
                    is_answer = sample.target[row] != IGNORE
                    yield Span(title + decode(tokens[: int(is_answer.int().argmax()) + 1].tolist()), False)
                    yield Span(decode(sample.target[row][is_answer].tolist()), True)

        return [list(of_rows(sample)) for sample in samples]

    def _title(self, sample: Batch, row: int) -> str:
        return ""

    def _reading(self) -> object:
        """The settings that `meaning` follows, besides the columns."""
        return bool(getattr(self.config, "chat_template", None))

    def _rows(self, reader: Reader) -> Iterator[tuple[str, TextRow]]:
        return reader.rows(self.meaning)

    def _corpus(self, work: Tokenizing, tokenizer: Tokenizer | None, one: Input) -> str:
        assert tokenizer
        one = replace(one, reading=(*one.reading, self._reading()))
        return work.encoded(one, tokenizer, self._rows, self.encoder(tokenizer.files))

    def _split(self, part: PreparedPart, prepared: DataSummary) -> tuple[Samples, Samples]:
        corpus = Corpus(part.train)
        if part.val:
            return Records(corpus, np.arange(len(corpus.ends))), Records(
                val := Corpus(part.val), np.arange(len(val.ends))
            )
        held_out = self._held_out(corpus, prepared)
        return Records(corpus, np.flatnonzero(~held_out)), Records(corpus, np.flatnonzero(held_out))

    def _held_out(self, corpus: Corpus, prepared: DataSummary) -> NDArray[np.bool_]:
        return held_out_rows(len(corpus.ends), self.config.val_fraction)

    def _tokenizer(self, work: Tokenizing) -> Tokenizer:
        tokenizer = self._fast_tokenizer(
            work, lambda reader: (text for _, row in self._rows(reader) for text in row.texts())
        )
        config = self.config
        return (
            templated(self.experiment, tokenizer, config.chat_template) if isinstance(config, Templated) else tokenizer
        )


def _tokenizer_of(prepared: DataSummary) -> FastTokenizer:
    tokenizer = read_tokenizer(Location(str(prepared.tokenizer)))
    assert isinstance(tokenizer, FastTokenizer)
    return tokenizer
