"""A conversation as the tokenizer's chat template writes it, and which of its tokens are the answers'."""

import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain.core.errors import InputError
from raytrain.core.text import first_line, read_chunks
from raytrain.data.reading.fields import Message
from raytrain.data.reading.rows import BadRow
from raytrain.data.text.tokenizers import TEMPLATE, FastTokenizer, TokenizerFiles, Tokens

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ (eos_token or sep_token) if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_ANY_DAY = datetime(2025, 1, 1)
"""Some templates write the date, and the same data must give the same tokens tomorrow."""
_EXAMPLE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Welcome"}]


def with_template(tokenizer: FastTokenizer, stated: str | None) -> TokenizerFiles:
    if tokenizer.end is None:
        raise InputError("this tokenizer has no end token, so no answer could end. Use another.")
    if stated and Path(stated).is_absolute():
        stated = "".join(read_chunks(Path(stated)))
    start = "{{ bos_token }}" * bool(tokenizer.starts)
    return {**tokenizer.files, TEMPLATE: stated or tokenizer.files.get(TEMPLATE) or start + _PLAIN_TEMPLATE}


class Chat:
    def __init__(self, tokenizer: FastTokenizer) -> None:
        self._tokenizer = tokenizer
        self._specials = tuple(sorted(tokenizer.special_tokens, key=len, reverse=True))
        self._closing = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self._specials))})")

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The template writes any start token itself."""
        return self._tokenizer.encode([self._written(messages, to_be_answered=True)])[0].tolist()

    def encode(self, messages: Sequence[Message]) -> tuple[Tokens, NDArray[np.bool_]]:
        """Its tokens up to the last answer's end, and for each whether it is trained on."""
        text, spans = self._with_answers(messages)
        encoded = self._tokenizer.backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoded.offsets).T
        # A tokenizer may trim the spaces off its offsets, which leaves a token of spaces an empty range.
        trained = np.logical_or.reduce([(ends > first) & (starts < last) for first, last in spans])
        kept = int(np.flatnonzero(trained).max(initial=0)) + 1
        return np.array(encoded.ids[:kept], np.uint32), trained[:kept]

    def stop_tokens(self) -> list[int]:
        """What ends an answer: the template's token, which need not be the tokenizer's own end token."""
        assert self._tokenizer.end is not None
        try:
            return list(dict.fromkeys([int(self.encode(_EXAMPLE)[0][-1]), self._tokenizer.end]))
        except BadRow:
            return [self._tokenizer.end]

    def _with_answers(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        text, spans, read = self._written(messages), [], 0
        for count, message in enumerate(messages, start=1):
            content = message["content"].strip()
            if message["role"] != "assistant":
                read = found + len(content) if (found := text.find(content, read)) >= 0 else read
                continue
            before = self._written(messages[: count - 1], to_be_answered=True)
            through = text if count == len(messages) else self._written(messages[:count])
            if text.startswith(through) and through.startswith(before):
                first, last = len(before), len(through.rstrip())
            elif content and (first := text.find(content, read)) >= 0:  # the template rewrites earlier turns
                closing = self._closing.match(text, first + len(content))
                last = closing.end() if closing else first + len(content)
            else:
                raise BadRow(f"the chat template leaves out the answer in message {count}.")
            spans.append((first, read := last))
        first, last = spans[-1]
        if not text[first:last].endswith(self._specials):
            raise InputError(
                "the chat template ends no answer with a special token, so the model could not learn to stop. "
                "Give data.chat_template one that writes {{ eos_token }} after each."
            )
        return text, spans

    def _written(self, messages: Sequence[Message], *, to_be_answered: bool = False) -> str:
        from jinja2 import TemplateSyntaxError

        render: Any = self._tokenizer.in_transformers.apply_chat_template
        try:
            return render(
                list(messages), tokenize=False, add_generation_prompt=to_be_answered, strftime_now=_ANY_DAY.strftime
            )
        except TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template is not valid: {first_line(error)}") from None
        except Exception as error:  # a template is a program
            raise BadRow(f"the chat template refuses it: {first_line(error)}") from None


def question_and_answer(tokenizer: FastTokenizer, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
    """For an encoder-decoder model, which reads all before the last answer as plain text."""
    *asked, answer = messages
    if answer["role"] != "assistant":
        raise BadRow("it does not end with an answer.")
    return encoder_input(tokenizer, asked), tokenizer.backend.encode(answer["content"]).ids


def encoder_input(tokenizer: FastTokenizer, messages: Sequence[Message]) -> list[int]:
    return tokenizer.backend.encode("\n".join(message["content"] for message in messages)).ids
