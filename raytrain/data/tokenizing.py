"""Filling the token cache from a `data` section's files."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.config.loader import blaming
from raytrain.config.plan import PreparedPart
from raytrain.config.schema.data import Files
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import FromHub, HuggingFace
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository
from raytrain.data.cache import Cache, local_folder
from raytrain.data.corpus import Corpus, CorpusWriter, cached_corpus
from raytrain.data.inputs import Input, Inputs
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.streams import Stream
from raytrain.data.reading.token_files import copy_tokens
from raytrain.data.text import making
from raytrain.data.text.encoding import Encode, Map, in_chunks
from raytrain.data.text.tokenizers import (
    PLAIN,
    FastTokenizer,
    PlainTokenizer,
    Tokenizer,
    TokenizerFiles,
    load_tokenizer,
    read_tokenizer,
    write_tokenizer,
)
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location

_CLUSTER_PAYS_FROM_BYTES = 256_000_000
BPE_SIZE, _BPE_LEARNS_FROM_CHARACTERS = 8192, 200_000_000

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Takes what is being done and to how many bytes, and gives a function to call with those that have been done."""


@dataclass(frozen=True)
class Means:
    """What the caller lends to the work."""

    progress: Progress = lambda _task, _total: nullcontext(lambda _done: None)
    cluster_map: Callable[[], Map] | None = None


Rows = Callable[[Reader], Iterator[Any]]
Texts = Callable[[Reader], Iterator[str]]


class Tokenizing:
    def __init__(
        self, experiment: Experiment, config: Files, means: Means, *, for_encoder_decoder: bool, validation_only: bool
    ) -> None:
        self._experiment, self._config, self._means = experiment, config, means
        self.for_encoder_decoder = for_encoder_decoder
        self._cache = Cache(Location(experiment.storage))
        self.inputs = Inputs(experiment, config, self._cache, validation_only=validation_only)
        self.tokenizer_name, self._revision, model = config.tokenizer, None, experiment.model
        if config.tokenizer == "auto" and isinstance(model, FromHub) and (source := getattr(model, "pretrained", None)):
            self.tokenizer_name, self._revision = source, model.revision

    def tokenizer(self, texts: Texts, alphabet: str = "") -> Tokenizer:
        """A new one is fitted to the `texts`. A new `char` tokenizer also knows the `alphabet`."""
        name, model = self.tokenizer_name, self._experiment.model
        if name in ("char", "bpe"):
            return self._fitted(name, texts, alphabet)
        if Path(name, PLAIN).is_absolute() and Path(name, PLAIN).is_file():  # another run's
            return load_tokenizer({PLAIN: Path(name, PLAIN).read_text()})
        if name in ("byte", "auto"):
            return load_tokenizer(PlainTokenizer.files_for(None))
        with blaming(self._experiment, "data.tokenizer"):
            trusts = isinstance(model, HuggingFace) and model.trust_remote_code
            return load_tokenizer(making.fetched(Repository(name, self._revision), trust_remote_code=trusts))

    def stored(self, tokenizer: Tokenizer) -> str:
        """Its entry in the cache."""

        def write(draft: Path) -> None:
            write_tokenizer(tokenizer.files, Location(str(draft)))

        return self._cache.entry("tokenizers", digest_of(tokenizer.files), write)

    def parts(self, corpus_of: Callable[[Input], str]) -> tuple[PreparedPart, ...]:
        def entry(one: Input) -> str:
            with blaming(self._experiment, one.key):
                return corpus_of(one)

        return tuple(
            PreparedPart(entry(train), entry(val) if val else None, train.part.weight)
            for train, val in self.inputs.parts
        )

    def copied(self, one: Input, dtype: str) -> str:
        """The cache's entry for files of ready tokens."""
        needs_room = dtype != "uint16" or any(Stream(file).ending == ".npy" for file in one.files)
        digest, token_type = digest_of(one.content, dtype), np.uint32 if needs_room else np.uint16
        return cached_corpus(self._cache, digest, token_type, partial(self._copy, one, dtype))

    def encoded(self, one: Input, tokenizer: Tokenizer, rows: Rows, encode: Encode) -> str:
        """The cache's entry for files whose `rows` are to be encoded."""
        digest, fill = digest_of(one.content, vars(encode)), partial(self._encode, one, rows, encode, tokenizer)
        id_type = np.min_scalar_type(tokenizer.vocab_size - 1)
        entry = cached_corpus(self._cache, digest, id_type, fill)
        # An entry is found by its content, so the rows that it names may be those of a file since renamed.
        counts, names = Corpus(entry).counts, [Path(str(file)).name for file in one.files]
        places = (*counts.cut_rows, *counts.dropped_rows, *counts.faults)
        if all(any(f"/{name}" in place for name in names) for place in places):
            return entry
        return cached_corpus(self._cache, digest_of(digest, names), id_type, fill)

    def _fitted(self, kind: str, texts: Texts, alphabet: str) -> Tokenizer:
        """An alphabet must hold the validation text too, where a BPE can encode any."""
        inputs = [one for both in self.inputs.parts for one in (both if kind == "char" else both[:1]) if one]
        size = self._config.vocab_size or BPE_SIZE

        def fit(draft: Path) -> None:
            with ExitStack() as reading:
                for one in inputs:
                    reading.enter_context(one.unchanged())
                total = sum(one.size for one in inputs)
                on_read = reading.enter_context(self._means.progress(f"fitting the {kind} tokenizer", total))
                most = _BPE_LEARNS_FROM_CHARACTERS // len(inputs) if kind == "bpe" else float("inf")
                read = (text for one in inputs for text in self._texts(one, texts, on_read, most))
                files = making.trained_bpe(read, size) if kind == "bpe" else _char_tokenizer(read, alphabet)
            write_tokenizer(files, Location(str(draft)))

        entry = self._cache.entry("tokenizers", digest_of(kind, size, [one.content for one in inputs]), fit)
        tokenizer = read_tokenizer(Location(str(local_folder(entry))))
        assert tokenizer
        return tokenizer

    def _texts(self, one: Input, texts: Texts, on_read: Callable[[int], None], most: float) -> Iterator[str]:
        reader = self._reader(one, on_read)
        with blaming(self._experiment, one.key):
            for text in texts(reader):
                yield text
                if (most := most - len(text)) <= 0:
                    return

    def _copy(self, one: Input, dtype: str, writer: CorpusWriter) -> None:
        with one.unchanged(), self._means.progress("reading tokens", one.size) as on_read:
            copy_tokens(one.files, dtype, writer, on_read)

    def _encode(self, one: Input, rows: Rows, encode: Encode, tokenizer: Tokenizer, writer: CorpusWriter) -> None:
        counts, mapping = writer.counts, self._map_for(one, tokenizer)
        with one.unchanged(), self._means.progress("tokenizing", one.size) as on_read:
            reader = self._reader(one, on_read)
            for encoded in mapping(encode, in_chunks(rows(reader))):
                if encoded.refusal:
                    raise InputError(encoded.refusal)
                for where, fault in encoded.bad_rows:
                    reader.pass_over(where, fault)
                counts.add_lost(encoded.cut, encoded.dropped, encoded.unlearned)
                writer.add_notes(encoded.notes)
                if encoded.tokens:
                    writer.add(
                        np.concatenate(encoded.tokens),
                        encoded.ends,
                        np.concatenate(encoded.trained) if encoded.trained else None,
                    )
        counts.skipped, counts.faults = reader.skipped, reader.faults
        if counts.tokens:
            return
        if counts.dropped:
            raise InputError(
                f"no answer begins within data.seq_len ({self._config.seq_len}), so nothing would be learned. "
                f"Raise it, or shorten the rows. The first is {counts.dropped_rows[0]}."
            )
        if counts.unlearned:
            raise InputError("every row is marked as not to be learned, so nothing would be. Check their weights.")
        if counts.skipped:
            raise InputError(f"every row is bad. The first is {counts.faults[0]}")
        raise InputError(
            f"{one.files[0] if len(one.files) == 1 else 'every file'} is empty. Name files that hold text."
        )

    def _map_for(self, one: Input, tokenizer: Tokenizer) -> Map:
        place = self._config.prepare_on
        pays = isinstance(tokenizer, FastTokenizer) and one.size >= _CLUSTER_PAYS_FROM_BYTES
        if self._means.cluster_map and (place == "cluster" or (place == "auto" and pays)):
            return self._means.cluster_map()
        return lambda encode, chunks: map(encode, chunks)

    def _reader(self, one: Input, on_read: Callable[[int], None]) -> Reader:
        return Reader(one.files, one.part, self._config.on_bad_row == "skip", on_read)


def _char_tokenizer(texts: Iterator[str], known: str) -> TokenizerFiles:
    alphabet = {"\n", *known}
    for text in texts:
        alphabet.update(text)
    return PlainTokenizer.files_for(alphabet)
