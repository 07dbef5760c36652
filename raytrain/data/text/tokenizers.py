"""Tokenizers. A few small files describe each wholly, so that it can be cached and travel with a run."""

import json
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from raytrain.core.errors import InputError
from raytrain.core.hub import import_extra
from raytrain.storage.location import Location

Tokens = NDArray[np.integer[Any]]
TokenizerFiles = Mapping[str, str]
PLAIN, FAST, SETTINGS, TEMPLATE = "alphabet.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_CHARACTERS_IN_A_TOKEN = 4
_TOKENS_THAT_A_CUT_CHANGES = 256
"""With room to spare: a cut changes only how the word that it falls in is split."""


class Tokenizer(Protocol):
    files: TokenizerFiles
    vocab_size: int
    starts: Sequence[int]
    """What goes before each document."""
    end: int | None
    """What follows each document. Without one, a line end separates them."""

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Adds no special tokens."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class PlainTokenizer:
    """One token for each UTF-8 byte, or for each character of an alphabet, in the order of their code points."""

    starts: Sequence[int] = ()
    end: int | None = None

    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        self.alphabet: str | None = json.loads(files[PLAIN])["alphabet"]
        self.vocab_size = len(self.alphabet) if self.alphabet is not None else 256

    @staticmethod
    def files_for(alphabet: Iterable[str] | None) -> TokenizerFiles:
        return {PLAIN: json.dumps({"alphabet": None if alphabet is None else "".join(sorted(alphabet))})}

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        if self.alphabet is None:
            return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]
        encoded: list[Tokens] = [self._token_of[_code_points(text)] for text in texts]
        for text, tokens in zip(texts, encoded, strict=True):
            if (tokens < 0).any():
                raise InputError(f"the tokenizer has no character {text[int(tokens.argmin())]!r}. Leave it out.")
        return encoded

    def decode(self, tokens: Sequence[int]) -> str:
        if self.alphabet is None:
            return bytes(tokens).decode(errors="replace")
        return "".join(self.alphabet[token] for token in tokens)

    @cached_property
    def _token_of(self) -> Tokens:
        table = np.full(0x110000, -1, np.int32)
        table[_code_points(self.alphabet or "")] = np.arange(self.vocab_size)
        return table


class FastTokenizer:
    """One of Hugging Face's. Only chat templates need `transformers`, which takes seconds to import."""

    def __init__(self, files: TokenizerFiles) -> None:
        import tokenizers

        self.files, self.backend = files, tokenizers.Tokenizer.from_str(files[FAST])
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab_size = max(self.backend.get_vocab().values()) + 1
        marked = self.backend.encode("a")
        self.starts: Sequence[int] = (
            marked.ids[: marked.special_tokens_mask.index(0)] if 0 in marked.special_tokens_mask else ()
        )
        settings = json.loads(files[SETTINGS])
        self.start_text: str | None = settings.get("bos_token") or settings.get("cls_token")
        self.end_text: str | None = settings.get("eos_token") or settings.get("sep_token")
        self.end: int | None = self.backend.token_to_id(self.end_text) if self.end_text else None
        self.pad: int = self.backend.token_to_id(settings.get("pad_token") or self.end_text or "") or 0
        self.max_length = int(min(settings.get("model_max_length") or sys.maxsize, sys.maxsize))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [np.array(one.ids, np.uint32) for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_start(self, text: str, count: int, *, add_special_tokens: bool = False) -> Any:
        """An `Encoding` whose first `count` tokens are those of the whole text, which may be far too long to encode."""
        length = _CHARACTERS_IN_A_TOKEN * (needed := count + _TOKENS_THAT_A_CUT_CHANGES)
        while True:
            encoded = self.backend.encode(text[:length], add_special_tokens=add_special_tokens)
            if length >= len(text) or len(encoded) >= needed:
                return encoded
            length *= 2

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    @cached_property
    def special_tokens(self) -> set[str]:
        return {token.content for token in self.backend.get_added_tokens_decoder().values() if token.content.strip()}

    @cached_property
    def in_transformers(self) -> Any:
        transformers = import_extra("transformers", "`chat` data")
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(self.files, Location(folder))
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def load_tokenizer(files: TokenizerFiles) -> Tokenizer:
    return _loaded(tuple(sorted(files.items())))


@lru_cache(2)  # a Ray task gets the files anew each time
def _loaded(files: tuple[tuple[str, str], ...]) -> Tokenizer:
    return PlainTokenizer(dict(files)) if PLAIN in dict(files) else FastTokenizer(dict(files))


def read_tokenizer(folder: Location) -> Tokenizer | None:
    files = {
        file.name: file.read().decode() for file in folder.children() if file.name in (PLAIN, FAST, SETTINGS, TEMPLATE)
    }
    return load_tokenizer(files) if files else None


def write_tokenizer(files: TokenizerFiles, folder: Location) -> None:
    for name, content in files.items():
        (folder / name).write(content.encode())


def files_in(folder: Path) -> TokenizerFiles:
    return {name: (folder / name).read_text("utf-8") for name in (FAST, SETTINGS, TEMPLATE) if (folder / name).exists()}


def _code_points(text: str) -> Tokens:
    return np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), "<u4")
