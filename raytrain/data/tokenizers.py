"""Tokenizers that need no download."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from raytrain.core.errors import InputError

Tokens = NDArray[np.integer[Any]]


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    def encode(self, text: str) -> Tokens: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def to_json(self) -> dict[str, str]: ...


class ByteTokenizer:
    vocab_size = 256

    def encode(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def to_json(self) -> dict[str, str]:
        return {"type": "byte"}


class CharTokenizer:
    """Numbers the characters of an alphabet in the order of their code points."""

    def __init__(self, alphabet: Iterable[str]) -> None:
        self._alphabet = "".join(sorted(alphabet))
        self._token_of = np.full(0x110000, -1, np.int32)
        self._token_of[_code_points(self._alphabet)] = np.arange(self.vocab_size)

    @property
    def vocab_size(self) -> int:
        return len(self._alphabet)

    def encode(self, text: str) -> Tokens:
        tokens = self._token_of[_code_points(text)]
        if (tokens < 0).any():
            raise InputError(f"the character {text[int(tokens.argmin())]!r} does not occur in the data. Leave it out.")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self._alphabet[token] for token in tokens)

    def to_json(self) -> dict[str, str]:
        return {"type": "char", "alphabet": self._alphabet}


def _code_points(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def fit_tokenizer(name: str, texts: Iterable[str]) -> Tokenizer:
    if name == "byte":
        return ByteTokenizer()
    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(text)
    return CharTokenizer(alphabet)


def tokenizer_from_json(stored: dict[str, str]) -> Tokenizer:
    return fit_tokenizer(stored["type"], [stored.get("alphabet", "")])
