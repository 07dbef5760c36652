"""`chat` data: conversations, each a sample or packed with others."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from raytrain.config.plan import DataSummary, PreparedPart
from raytrain.config.schema.data import ChatData
from raytrain.data.corpus import Corpus
from raytrain.data.inputs import Input
from raytrain.data.kinds.files import FileKind, templated
from raytrain.data.reading.documents import Reader
from raytrain.data.samples import Conversations, Packs, Samples, SampleSource, held_out_rows, padded
from raytrain.data.text.encoding import ConversationEncoder
from raytrain.data.text.tokenizers import Tokenizer
from raytrain.data.tokenizing import Tokenizing


class ChatKind(FileKind[ChatData]):
    def open(self, prepared: DataSummary) -> SampleSource:
        source = super().open(prepared)
        return source if self.config.packing else replace(source, collate=partial(padded, most=self.config.seq_len))

    def sample_lengths(self, source: SampleSource) -> tuple[int, int] | None:
        if not (lengths := [part.lengths() for part in source.train if isinstance(part, Conversations)]):
            return None  # packs are all of full length
        weighted = sum(one.mean() * weight for one, weight in zip(lengths, source.weights, strict=True))
        return round(weighted / sum(source.weights)), min(int(max(one.max() for one in lengths)), self.config.seq_len)

    def _corpus(self, work: Tokenizing, tokenizer: Tokenizer | None, one: Input) -> str:
        assert tokenizer
        config = self.config
        encode = ConversationEncoder(tokenizer.files, config.seq_len, work.for_encoder_decoder, config.train_on_prompts)
        return work.encoded(one, tokenizer, Reader.conversations, encode)

    def _split(self, part: PreparedPart, prepared: DataSummary) -> tuple[Samples, Samples]:
        config, for_encoder_decoder = self.config, prepared.for_encoder_decoder
        corpus, other = Corpus(part.train), Corpus(part.val or part.train)
        held_out = held_out_rows(len(corpus.ends), 0 if part.val else config.val_fraction)
        train = Conversations(corpus, np.flatnonzero(~held_out), for_encoder_decoder)
        val = Conversations(
            other, np.arange(len(other.ends)) if part.val else np.flatnonzero(held_out), for_encoder_decoder
        )
        return (Packs(train, config.seq_len), Packs(val, config.seq_len)) if config.packing else (train, val)

    def _tokenizer(self, work: Tokenizing) -> Tokenizer:
        tokenizer = self._fast_tokenizer(work, _texts_said)
        return (
            tokenizer if work.for_encoder_decoder else templated(self.experiment, tokenizer, self.config.chat_template)
        )

    def _suits_encoder_decoder(self) -> bool:
        return not (self.config.packing or self.config.chat_template or self.config.train_on_prompts)


def _texts_said(reader: Reader) -> Iterator[str]:
    return (text for _, conversation in reader.conversations() for text in conversation.texts())
