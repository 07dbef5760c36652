"""Tokenizing one chunk of a corpus. A chunk's result depends on nothing else, so any process may compute it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytrain.core.errors import InputError
from raytrain.data.reading.documents import Conversation, Passage
from raytrain.data.reading.rows import BadRow
from raytrain.data.text.chat import Chat, question_and_answer
from raytrain.data.text.tokenizers import FastTokenizer, TokenizerFiles, Tokens, load_tokenizer

_CHUNK_CHARACTERS = 1 << 20


@dataclass
class Encoded:
    tokens: list[Tokens] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """Where documents end within the tokens."""
    trained: list[Any] = field(default_factory=list)
    """For conversations: whether each token is a target."""
    cut: int = 0
    dropped: int = 0
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    refusal: str | None = None
    """Raised in a Ray task, an error would come back wrapped in a traceback."""


Encode = Callable[[Any], Encoded]
Map = Callable[[Encode, Iterable[Any]], Iterable[Encoded]]
"""Like `map`: lazy, and in order."""


def in_chunks(items: Iterable[Passage] | Iterable[Conversation]) -> Iterator[list[Any]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += 64 + (
            len(item.text) if isinstance(item, Passage) else sum(len(one["content"]) for one in item.messages)
        )
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


@dataclass(frozen=True)
class DocumentEncoder:
    files: TokenizerFiles

    def __call__(self, passages: Sequence[Passage]) -> Encoded:
        tokenizer, result, count = load_tokenizer(self.files), Encoded(), 0
        texts = [one.text + "\n" * (one.ends and tokenizer.end is None and one.text[-1] != "\n") for one in passages]
        try:
            encoded = tokenizer.encode(texts)
        except InputError as error:
            return Encoded(refusal=str(error))
        starts, ends = (
            np.array(tokenizer.starts, np.uint32),
            np.array([tokenizer.end] * (tokenizer.end is not None), np.uint32),
        )
        pieces = []
        for passage, tokens in zip(passages, encoded, strict=True):
            own = [*[starts] * passage.begins, tokens, *[ends] * passage.ends]
            pieces += own
            count += sum(map(len, own))
            result.ends += [count] * passage.ends
        result.tokens = [np.concatenate(pieces, dtype=np.min_scalar_type(tokenizer.vocab_size - 1), casting="unsafe")]
        return result


@dataclass(frozen=True)
class ConversationEncoder:
    files: TokenizerFiles
    seq_len: int
    for_encoder_decoder: bool

    def __call__(self, conversations: Sequence[Conversation]) -> Encoded:
        tokenizer, result, count = load_tokenizer(self.files), Encoded(), 0
        assert isinstance(tokenizer, FastTokenizer)
        chat = Chat(tokenizer)
        for where, messages in conversations:
            try:
                tokens, trained, is_cut = (
                    self._pair(tokenizer, messages) if self.for_encoder_decoder else self._turns(chat, messages)
                )
            except BadRow as fault:
                result.bad_rows.append((where, str(fault)))
                continue
            except InputError as error:
                return Encoded(refusal=str(error))
            if not trained[1:].any():
                result.dropped += 1
                continue
            result.cut += is_cut
            result.tokens.append(tokens)
            result.trained.append(trained)
            result.ends.append(count := count + len(tokens))
        return result

    def _turns(self, chat: Chat, messages: Any) -> tuple[Tokens, Any, bool]:
        tokens, trained = chat.encode(messages)
        most = self.seq_len + 1  # the last is only a target
        return tokens[:most], trained[:most], len(tokens) > most

    def _pair(self, tokenizer: FastTokenizer, messages: Any) -> tuple[Tokens, Any, bool]:
        whole = question_and_answer(tokenizer, messages)
        question, answer = (part[: self.seq_len] for part in whole)
        trained = np.arange(len(question) + len(answer)) >= len(question)
        return np.array(question + answer, np.uint32), trained, max(map(len, whole)) > self.seq_len
