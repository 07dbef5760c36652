"""A conversation's tokens, as its chat template writes it, and which of them are trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain.data.reading.conversations import Conversation
from raytrain.data.reading.fields import text_of
from raytrain.data.reading.messages import LEARNED, Message, as_text, reasoning
from raytrain.data.reading.rows import BadRow
from raytrain.data.text.answers import AnswerFinder
from raytrain.data.text.template import Template
from raytrain.data.text.tokenizers import FastTokenizer, Tokens
from raytrain.data.text.transcript import Transcriber
from raytrain.data.text.turn_ends import find_turn_ends


class Example(NamedTuple):
    tokens: Tokens
    trained: NDArray[np.bool_]
    is_cut: bool


class Chat:
    def __init__(self, tokenizer: FastTokenizer) -> None:
        self._tokenizer, template = tokenizer, Template(tokenizer)
        self._transcribe = Transcriber(template)
        self._ends = find_turn_ends(self._transcribe, tokenizer)
        self._answers = AnswerFinder(template, self._ends, tokenizer.special_tokens)
        self._end_texts = [*self._ends.tokens, str(tokenizer.end_text)]

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The template writes any start token itself."""
        text = self.text(Conversation(list(messages)), to_be_answered=True)
        return self._tokenizer.encode([text])[0].tolist()

    def text(self, conversation: Conversation, *, to_be_answered: bool = False) -> str:
        return self._transcribe(conversation, to_be_answered=to_be_answered).text

    def encode(self, conversation: Conversation, seq_len: int) -> Example:
        """Its tokens up to the last answer's end, or as many as make a sample of `seq_len`."""
        most = seq_len + 1  # the last is only a target
        conversation = _without_repeated_tokens(_shortened(conversation, most), self._ends.start, self._end_texts)
        self._check_control_tokens(conversation)
        transcript = self._answers.closed(self._transcribe(conversation))
        encoded = self._tokenizer.encode_start(transcript.text, most + 1)
        tokens, (starts, ends) = np.array(encoded.ids[: most + 1], np.uint32), np.array(encoded.offsets[: most + 1]).T
        trained, is_cut = np.zeros(len(tokens), np.bool_), False
        for first, last in self._answers.spans(transcript):
            # A tokenizer may trim the spaces off its offsets, which leaves a token of spaces an empty range.
            begin, beyond = int(np.searchsorted(ends, first, "right")), int(np.searchsorted(starts, last))
            if begin < beyond and starts[begin] < first:  # a special token may take in the spaces that follow it
                begin += transcript.text[starts[begin] : first].strip() in self._tokenizer.special_tokens
            trained[begin:beyond] = True
            if is_cut := beyond > most:
                break
        if not is_cut and not trained[1:].any():
            raise BadRow("the chat template leaves nothing of its answers to train on.")
        kept = most if is_cut else int(np.flatnonzero(trained)[-1]) + 1
        return Example(tokens[:kept], trained[:kept], is_cut)

    def stop_tokens(self) -> list[int]:
        """What ends an answer: the template's tokens, which need not be the tokenizer's own end token."""
        ends = (token for token in self._ends.tokens if token not in self._ends.within_answers)
        ids = (self._tokenizer.backend.token_to_id(token) for token in ends)
        return list(dict.fromkeys(token for token in (*ids, self._tokenizer.end) if token is not None))

    def _check_control_tokens(self, conversation: Conversation) -> None:
        """Such a tokenizer encodes a token's text within a message as plain text, and gives no offsets for that."""
        if self._tokenizer.in_transformers.sanitize_control_tokens:
            for text in conversation.texts():
                if found := [token for token in self._tokenizer.special_tokens if token in text]:
                    raise BadRow(f"it holds `{min(found)}`, which this tokenizer's `sanitize_control_tokens` forbids.")


def question_and_answer(tokenizer: FastTokenizer, conversation: Conversation, seq_len: int) -> Example:
    """For an encoder-decoder model, which reads all before the last answer as plain text."""
    start, ends = tokenizer.decode(tokenizer.starts), [tokenizer.end_text] if tokenizer.end_text else []
    *asked, answer = messages = _without_repeated_tokens(conversation, start, ends).messages
    if LEARNED not in answer:
        raise BadRow("it does not end with an answer to learn.")
    if conversation.variables or any("tool_calls" in one or reasoning(one) for one in messages):
        raise BadRow("it has tools or reasoning, and an encoder-decoder model has no template to write them.")
    if not asked:
        raise BadRow("it has nothing before its answer for the encoder to read.")
    whole = [
        tokenizer.encode_start(_joined(part), seq_len + 1, add_special_tokens=True).ids for part in (asked, [answer])
    ]
    question, reply = (part[:seq_len] for part in whole)
    trained = np.arange(len(question) + len(reply)) >= len(question)
    return Example(np.array(question + reply, np.uint32), trained, max(map(len, whole)) > seq_len)


def encoder_input(tokenizer: FastTokenizer, messages: Sequence[Message]) -> list[int]:
    return tokenizer.backend.encode(_joined(messages)).ids


def _joined(messages: Sequence[Message]) -> str:
    return "\n".join(text_of(as_text(message["content"]), "a tool's result") for message in messages)


def _shortened(conversation: Conversation, most: int) -> Conversation:
    """Without a middle that lies beyond `most` tokens. Its end decides how earlier turns are written, and stays."""
    messages = conversation.messages
    if (last := conversation.answers[-1]) <= most:
        return conversation
    asked = [place for place in range(most, last + 1) if messages[place]["role"] == "user"]
    joints = asked or [place for place in range(most, last + 1) if messages[place]["role"] == "assistant"]
    system = [one for one in messages[joints[0] : joints[-1]] if one["role"] == "system"]  # some templates gather them
    return replace(conversation, messages=[*messages[: joints[0]], *system, *messages[joints[-1] :]])


def _without_repeated_tokens(conversation: Conversation, start: str, ends: Sequence[str]) -> Conversation:
    """Texts that were made for another trainer often have the start and end tokens which are about to be added."""

    def bare(message: Message) -> Message:
        if not isinstance(text := as_text(message["content"]), str):
            return message
        if start and text.lstrip().startswith(start):
            text = text.lstrip().removeprefix(start)
        while message["role"] == "assistant" and (end := next(filter(text.rstrip().endswith, ends), None)):
            text = text.rstrip().removesuffix(end)
        return message if text == as_text(message["content"]) else message | {"content": text}

    return replace(conversation, messages=[bare(message) for message in conversation.messages])
