"""Text files as one memory-mapped stream of tokens, cached by their content."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from raytrain.core.errors import InputError
from raytrain.core.text import read_chunks
from raytrain.data.tokenizers import Tokenizer, Tokens, fit_tokenizer, tokenizer_from_json

_FORMAT = 1


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._description = json.loads((folder / "corpus.json").read_text())
        self.fingerprint: str = self._description["fingerprint"]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_from_json(self._description["tokenizer"])

    @cached_property
    def tokens(self) -> Tokens:
        shape = (self._description["tokens"],)
        return np.asarray(np.memmap(self.folder / "tokens.bin", self._description["dtype"], "r", shape=shape))


def prepare_corpus(files: list[Path], tokenizer: str, cache: Path) -> Corpus:
    folder = cache / _cache_key(files, tokenizer)
    with suppress(OSError, ValueError, KeyError):  # a damaged entry is built again
        if len((corpus := Corpus(folder)).tokens):
            return corpus

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=".draft-") as draft:
        _tokenize(files, fit_tokenizer(tokenizer, _texts(files)), Path(draft))
        # The description goes last and makes the entry valid. Two submits at once would move in equal files.
        for name in ("tokens.bin", "corpus.json"):
            Path(draft, name).replace(folder / name)
    return Corpus(folder)


def _cache_key(files: list[Path], tokenizer: str) -> str:
    key = hashlib.sha256(f"{_FORMAT} {tokenizer}".encode())
    for path in files:
        try:
            with path.open("rb") as file:
                key.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Make it readable, or leave it out.") from None
    return key.hexdigest()[:32]


def _texts(files: list[Path]) -> Iterator[str]:
    """The files' text in chunks, with a line end wherever one file would otherwise run into the next."""
    chunk = "\n"
    for path in files:
        if not chunk.endswith("\n"):
            yield (chunk := "\n")
        for chunk in read_chunks(path):
            if "\0" in chunk:
                raise InputError(f"{path} is a binary file. Leave it out, with a pattern such as *.txt.")
            yield chunk


def _tokenize(files: list[Path], tokenizer: Tokenizer, folder: Path) -> None:
    dtype = np.min_scalar_type(max(tokenizer.vocab_size - 1, 0)).newbyteorder("<")
    # Taken from the tokens, so that saving a file with other line ends does not make it other data.
    fingerprint = hashlib.sha256(json.dumps(tokenizer.to_json()).encode())
    count = 0
    with (folder / "tokens.bin").open("wb") as file:
        for text in _texts(files):
            tokens = tokenizer.encode(text).astype(dtype)
            file.write(tokens.data)
            fingerprint.update(tokens.data)
            count += len(tokens)
    if count == 0:
        raise InputError(f"{files[0] if len(files) == 1 else 'every file'} is empty. Name files that hold text.")
    description = {
        "format": _FORMAT,
        "tokenizer": tokenizer.to_json(),
        "dtype": dtype.str,
        "tokens": count,
        "fingerprint": fingerprint.hexdigest(),
    }
    (folder / "corpus.json").write_text(json.dumps(description))
