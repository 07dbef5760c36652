"""Tokenizing rows that have several texts, or more than text. In the cache a row is one document with a note."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raytrain.core.errors import InputError
from raytrain.data.reading.examples import TextRow
from raytrain.data.reading.rows import BadRow
from raytrain.data.text.chat import Chat
from raytrain.data.text.encoding import Encoded
from raytrain.data.text.tokenizers import FAST, FastTokenizer, TokenizerFiles, load_tokenizer

_MOST_CHARACTERS_IN_A_TOKEN = 64


class Record(NamedTuple):
    sequences: list[list[int]]
    note: dict[str, Any]
    is_cut: bool = False


@dataclass(frozen=True)
class RecordEncoder(ABC):
    files: TokenizerFiles
    seq_len: int

    def __call__(self, rows: Sequence[tuple[str, TextRow]]) -> Encoded:
        tokenizer, result, count = load_tokenizer(self.files), Encoded(), 0
        assert isinstance(tokenizer, FastTokenizer)
        for where, row in rows:
            try:
                records = self.records(tokenizer, row)
            except BadRow as fault:
                result.bad_rows.append((where, str(fault)))
                continue
            except InputError as error:
                return Encoded(refusal=str(error))
            result.cut += [where] * any(record.is_cut for record in records)
            for sequences, note, _ in records:
                result.tokens.append(np.array([token for sequence in sequences for token in sequence], np.uint32))
                result.ends.append(count := count + len(result.tokens[-1]))
                result.notes.append(note | {"lengths": list(map(len, sequences))})
        return result

    @abstractmethod
    def records(self, tokenizer: FastTokenizer, row: TextRow) -> list[Record]:
        """Raises `BadRow`."""

    def _tokens(self, tokenizer: FastTokenizer, said: Any, *, is_prompt: bool = False) -> list[int]:
        """As TRL has them, and a few more than fit."""
        is_plain = isinstance(said, str)
        text = said if is_plain else _chat(tokenizer).text(said, to_be_answered=is_prompt)
        tokens = tokenizer.encode_start(text, self.seq_len + 2, add_special_tokens=is_plain).ids
        if is_plain and tokenizer.starts and tokens[:2] == [tokenizer.starts[0]] * 2:
            del tokens[0]
        if not is_plain or tokenizer.end is None:
            return tokens
        bare = tokens[:-1] if tokens[-1:] == [tokenizer.end] and tokens[1:] else tokens
        return bare if is_prompt else [*bare, tokenizer.end]

    def _no_room(self, tokens: int) -> BadRow:
        length = f"more than {self.seq_len:,}" if tokens > self.seq_len else f"{tokens:,}"
        return BadRow(f"its prompt has {length} tokens, which leaves no room in data.seq_len ({self.seq_len:,}).")


@lru_cache(2)
def _chat(tokenizer: FastTokenizer) -> Chat:
    return Chat(tokenizer)


@dataclass(frozen=True)
class PreferenceEncoder(RecordEncoder):
    unpairs: bool

    def records(self, tokenizer: FastTokenizer, row: TextRow) -> list[Record]:
        """An answer begins where its tokens part from the prompt's, since a tokenizer may merge across the two."""
        asked = self._tokens(tokenizer, row.parts[0], is_prompt=True)
        wholes = [self._tokens(tokenizer, whole) for whole in row.parts[1:]]
        alike = (len(set(tokens)) == 1 for tokens in zip(asked, *(whole[:-1] for whole in wholes), strict=False))
        start = max([*alike, False].index(False), 1)  # nothing predicts the very first token
        if start >= self.seq_len:
            raise self._no_room(start)
        kept, is_cut = [whole[: self.seq_len] for whole in wholes], max(map(len, wholes)) > self.seq_len
        if kept[1:] == kept[:1]:
            where = f"within data.seq_len ({self.seq_len:,})" if is_cut else "once they are tokenized"
            raise BadRow(f"its answers are the same {where}.")
        note = row.note | {"start": start, "is_chat": not isinstance(row.parts[0], str)}
        if self.unpairs and kept[1:]:
            return [Record([one], note | {"desirable": one is kept[0]}, is_cut) for one in kept]
        return [Record(kept, note, is_cut)]


class PromptEncoder(RecordEncoder):
    def records(self, tokenizer: FastTokenizer, row: TextRow) -> list[Record]:
        if len(tokens := self._tokens(tokenizer, row.parts[0], is_prompt=True)) >= self.seq_len:
            raise self._no_room(len(tokens))
        if not tokens:
            raise BadRow("the tokenizer leaves nothing of its prompt.")
        return [Record([tokens], row.note | {"is_chat": not isinstance(row.parts[0], str)})]


class PairEncoder(RecordEncoder):
    def records(self, tokenizer: FastTokenizer, row: TextRow) -> list[Record]:
        encoded = [_truncated(tokenizer, self.seq_len, text.strip()) for text in row.parts]
        return [Record([one.ids for one in encoded], row.note, any(one.overflowing for one in encoded))]


@dataclass(frozen=True)
class ClassificationEncoder(RecordEncoder):
    has_token_types: bool

    def records(self, tokenizer: FastTokenizer, row: TextRow) -> list[Record]:
        encoded = _truncated(tokenizer, self.seq_len, *row.parts)
        types = {"token_types": encoded.type_ids} if self.has_token_types and any(encoded.type_ids) else {}
        return [Record([encoded.ids], row.note | types, bool(encoded.overflowing))]


def _truncated(tokenizer: FastTokenizer, seq_len: int, *texts: str) -> Any:
    """With the special tokens around it, as transformers gives it with `truncation=True`."""
    length = min(seq_len, tokenizer.max_length)
    encoded = _truncating(tokenizer, length).encode(*(text[: length * _MOST_CHARACTERS_IN_A_TOKEN] for text in texts))
    if not encoded.ids:
        raise BadRow("the tokenizer leaves nothing of its text.")
    return encoded


@lru_cache(2)
def _truncating(tokenizer: FastTokenizer, length: int) -> Any:
    backend = type(tokenizer.backend).from_str(tokenizer.files[FAST])
    backend.no_padding()
    backend.enable_truncation(length)
    return backend
