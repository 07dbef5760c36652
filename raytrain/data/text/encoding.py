"""Tokenizing one chunk of a corpus. A chunk's result depends on nothing else, so any process may compute it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from raytrain.core.errors import InputError
from raytrain.data.reading.conversations import Conversation
from raytrain.data.reading.documents import Passage
from raytrain.data.reading.rows import BadRow
from raytrain.data.text.chat import Chat, question_and_answer
from raytrain.data.text.tokenizers import FastTokenizer, Tokenizer, TokenizerFiles, Tokens, load_tokenizer

_CHUNK_CHARACTERS = 1 << 20


@dataclass
class Encoded:
    tokens: list[Tokens] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """Where documents end within the tokens."""
    trained: list[Any] = field(default_factory=list)
    """For conversations: whether each token is a target."""
    notes: list[dict[str, Any]] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """The places of the rows that are too long."""
    unlearned: int = 0
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    refusal: str | None = None
    """Raised in a Ray task, an error would come back wrapped in a traceback."""
    skipped: int = 0
    faults: list[str] = field(default_factory=list)
    bytes_read: int = 0
    lines: int = 0
    """Of a span of a file. Only its last result has them."""

    def renumbered(self, file: object, lines_before: int) -> "Encoded":
        """For a span, whose reader has counted lines from its own start."""
        place = re.compile(rf"(?<=^{re.escape(str(file))}:)\d+")

        def moved(texts: list[str]) -> list[str]:
            return [place.sub(lambda line: str(int(line[0]) + lines_before), text) for text in texts]

        refusal = self.refusal and moved([self.refusal])[0]
        return replace(
            self, cut=moved(self.cut), dropped=moved(self.dropped), faults=moved(self.faults), refusal=refusal
        )


Encode = Callable[[Any], Encoded]


def in_chunks(items: Iterable[Passage] | Iterable[tuple[str, Any]]) -> Iterator[list[Any]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += 64 + (len(item.text) if isinstance(item, Passage) else sum(map(len, item[1].texts())))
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
        texts = [_text_of(passage, tokenizer) for passage in passages]
        try:
            encoded = tokenizer.encode(texts)
        except InputError as error:
            return Encoded(refusal=str(error))
        pieces = []
        for passage, tokens in zip(passages, encoded, strict=True):
            own = _with_start_and_end(tokens, passage, tokenizer)
            pieces += own
            count += sum(map(len, own))
            result.ends += [count] * passage.ends
        result.tokens = [np.concatenate(pieces, dtype=np.min_scalar_type(tokenizer.vocab_size - 1), casting="unsafe")]
        return result


def _text_of(passage: Passage, tokenizer: Tokenizer) -> str:
    """Spaces outside a document's own start and end tokens are the file's, like its last line end."""
    text = passage.text
    if isinstance(tokenizer, FastTokenizer):
        if passage.begins and tokenizer.start_text and text.lstrip().startswith(tokenizer.start_text):
            text = text.lstrip()
        if passage.ends and tokenizer.end_text and text.rstrip().endswith(tokenizer.end_text):
            text = text.rstrip()
    return text + "\n" * (passage.ends and tokenizer.end is None and text[-1] != "\n")


def _with_start_and_end(tokens: Tokens, passage: Passage, tokenizer: Tokenizer) -> list[Tokens]:
    """Each once, also where the text has them already."""
    starts = list(tokenizer.starts) * passage.begins
    ends = [tokenizer.end] if passage.ends and tokenizer.end is not None else []
    if starts and tokens[: len(starts)].tolist() == starts:
        tokens = tokens[len(starts) :]
    elif passage.begins and tokens[:1].tolist() == [tokenizer.end]:  # as under GPT-2's, where one token is both
        tokens = tokens[1:]
    if ends and tokens[-1:].tolist() == ends:
        tokens = tokens[:-1]
    return [np.array(starts, np.uint32), tokens, np.array(ends, np.uint32)]


@dataclass(frozen=True)
class ConversationEncoder:
    files: TokenizerFiles
    seq_len: int
    for_encoder_decoder: bool
    trains_prompts: bool = False

    def __call__(self, conversations: Sequence[tuple[str, Conversation]]) -> Encoded:
        try:
            return self._encoded(conversations)
        except InputError as error:
            return Encoded(refusal=str(error))

    def _encoded(self, conversations: Sequence[tuple[str, Conversation]]) -> Encoded:
        tokenizer, result, count = load_tokenizer(self.files), Encoded(), 0
        assert isinstance(tokenizer, FastTokenizer)
        encode = partial(question_and_answer, tokenizer) if self.for_encoder_decoder else Chat(tokenizer).encode
        for where, conversation in conversations:
            if not conversation.answers:
                result.unlearned += 1
                continue
            try:
                tokens, trained, is_cut = encode(conversation, self.seq_len)
            except BadRow as fault:
                result.bad_rows.append((where, str(fault)))
                continue
            trained[1:] |= self.trains_prompts
            if not trained[1:].any():
                result.dropped.append(where)
                continue
            result.cut += [where] * is_cut
            result.tokens.append(tokens)
            result.trained.append(trained)
            result.ends.append(count := count + len(tokens))
        return result
