"""Filling the token cache from a `data` section's files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from raytrain.config.loader import blaming
from raytrain.config.plan import PreparedPart
from raytrain.config.schema.data import ChatData, Files, Part, TokenData
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import FromHub, HuggingFace
from raytrain.core.digests import content_digests, digest_of
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository
from raytrain.core.storage import Location
from raytrain.data.cache import Cache, local_folder
from raytrain.data.corpus import FORMAT, CorpusWriter, cached_corpus
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.finding import size_of, training_files, validation_files
from raytrain.data.reading.streams import Stream
from raytrain.data.reading.token_files import copy_tokens
from raytrain.data.text import making
from raytrain.data.text.chat import with_template
from raytrain.data.text.encoding import ConversationEncoder, DocumentEncoder, Encode, Map, in_chunks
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

_CLUSTER_PAYS_FROM_BYTES = 256_000_000
BPE_SIZE, _BPE_LEARNS_FROM_CHARACTERS = 8192, 200_000_000

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Takes what is being done and to how many bytes, and gives a function to call with those that have been done."""


@dataclass(frozen=True)
class Means:
    """What the caller lends to the work."""

    progress: Progress = lambda _task, _total: nullcontext(lambda _done: None)
    cluster_map: Callable[[], Map] | None = None


@dataclass(frozen=True)
class _Input:
    key: str
    """That of the experiment which names it."""
    part: Part
    files: Sequence[Location]
    content: str
    """A digest of the files and of how they are read."""

    @property
    def size(self) -> int:
        return sum(map(size_of, self.files))


class Tokenizing:
    def __init__(self, experiment: Experiment, means: Means, *, for_encoder_decoder: bool) -> None:
        assert isinstance(experiment.data, Files)
        self._experiment, self._config, self._means = experiment, experiment.data, means
        self._for_encoder_decoder = for_encoder_decoder
        self._cache = Cache(Location(experiment.storage))
        self._inputs = [self._inputs_of(index, part) for index, part in enumerate(self._config.parts)]

    def tokenizer(self) -> Tokenizer | None:
        """Ready tokens need none."""
        config, model = self._config, self._experiment.model
        name, revision = config.tokenizer, None
        if name == "auto" and isinstance(model, FromHub) and (source := getattr(model, "pretrained", None)):
            name, revision = source, model.revision
        elif name == "auto" and isinstance(config, TokenData):
            return None
        if name in ("char", "bpe"):
            tokenizer = self._fitted(name)
        elif Path(name, PLAIN).is_absolute() and Path(name, PLAIN).is_file():  # another run's
            tokenizer = load_tokenizer({PLAIN: Path(name, PLAIN).read_text()})
        elif name in ("byte", "auto"):
            tokenizer = load_tokenizer(PlainTokenizer.files_for(None))
        else:
            with blaming(self._experiment, "data.tokenizer"):
                trusts = isinstance(model, HuggingFace) and model.trust_remote_code
                tokenizer = load_tokenizer(making.fetched(Repository(name, revision), trust_remote_code=trusts))
        if not isinstance(config, ChatData):
            return tokenizer
        if isinstance(tokenizer, PlainTokenizer):
            tokenizer = load_tokenizer(making.as_fast(tokenizer, with_end=True))
        assert isinstance(tokenizer, FastTokenizer)
        with blaming(self._experiment, "data.chat_template" if config.chat_template else "data.tokenizer"):
            return (
                tokenizer
                if self._for_encoder_decoder
                else load_tokenizer(with_template(tokenizer, config.chat_template))
            )

    def stored(self, tokenizer: Tokenizer) -> Path:
        def write(draft: Path) -> None:
            write_tokenizer(tokenizer.files, Location(str(draft)))

        return local_folder(self._cache.entry("tokenizers", digest_of(tokenizer.files), write))

    def parts(self, tokenizer: Tokenizer | None) -> Iterator[PreparedPart]:
        for inputs in self._inputs:
            train, *val = (self._corpus(one, tokenizer) for one in inputs)
            yield PreparedPart(train, val[0] if val else None, inputs[0].part.weight)

    def _inputs_of(self, index: int, part: Part) -> list[_Input]:
        """That for training, and any for validation."""
        within, found = f"data.mix.{index}" if self._config.mix else "data", []
        keys = "dataset" if part.dataset else "path", "val_split" if part.val_split else "val_path"
        for key, find in zip(keys, (training_files, validation_files), strict=True):
            with blaming(self._experiment, f"{within}.{key}"):
                if files := find(part, Location(self._experiment.storage).local):
                    digests = content_digests(files, self._cache.location)
                    endings = [Stream(file).ending for file in files]
                    reading = [self._config.type, self._config.on_bad_row, part.format, part.encoding, part.columns]
                    found.append(_Input(f"{within}.{key}", part, files, digest_of(FORMAT, digests, endings, reading)))
        return found

    def _fitted(self, kind: str) -> Tokenizer:
        """An alphabet must hold the validation text too, where a BPE can encode any."""
        inputs = [one for both in self._inputs for one in (both if kind == "char" else both[:1])]
        size = self._config.vocab_size or BPE_SIZE

        def fit(draft: Path) -> None:
            with self._means.progress(f"fitting the {kind} tokenizer", sum(one.size for one in inputs)) as on_read:
                most = _BPE_LEARNS_FROM_CHARACTERS // len(inputs) if kind == "bpe" else float("inf")
                texts = (text for one in inputs for text in self._texts(one, on_read, most))
                files = making.trained_bpe(texts, size) if kind == "bpe" else self._alphabet(texts)
            write_tokenizer(files, Location(str(draft)))

        entry = self._cache.entry("tokenizers", digest_of(kind, size, [one.content for one in inputs]), fit)
        tokenizer = read_tokenizer(Location(str(local_folder(entry))))
        assert tokenizer
        return tokenizer

    def _alphabet(self, texts: Iterator[str]) -> TokenizerFiles:
        # A chat template writes words of its own.
        alphabet = {"\n", *(map(chr, range(32, 127)) if isinstance(self._config, ChatData) else ())}
        for text in texts:
            alphabet.update(text)
        return PlainTokenizer.files_for(alphabet)

    def _texts(self, one: _Input, on_read: Callable[[int], None], most: float) -> Iterator[str]:
        reader = self._reader(one, on_read)
        said = (message["content"] for conversation in reader.conversations() for message in conversation.messages)
        with blaming(self._experiment, one.key):
            for text in said if isinstance(self._config, ChatData) else (passage.text for passage in reader.passages()):
                yield text
                if (most := most - len(text)) <= 0:
                    return

    def _corpus(self, one: _Input, tokenizer: Tokenizer | None) -> str:
        config = self._config
        with blaming(self._experiment, one.key):
            if isinstance(config, TokenData):
                needs_room = config.dtype != "uint16" or any(Stream(file).ending == ".npy" for file in one.files)
                digest, token_type = digest_of(one.content, config.dtype), np.uint32 if needs_room else np.uint16
                return cached_corpus(self._cache, digest, token_type, partial(self._copy, one, config.dtype))
            assert tokenizer
            encode: Encode = DocumentEncoder(tokenizer.files)
            if isinstance(config, ChatData):
                encode = ConversationEncoder(tokenizer.files, config.seq_len, self._for_encoder_decoder)
            digest, fill = digest_of(one.content, vars(encode)), partial(self._encode, one, encode, tokenizer)
            return cached_corpus(self._cache, digest, np.min_scalar_type(tokenizer.vocab_size - 1), fill)

    def _copy(self, one: _Input, dtype: str, writer: CorpusWriter) -> None:
        with self._means.progress("reading tokens", one.size) as on_read:
            copy_tokens(one.files, dtype, writer, on_read)

    def _encode(self, one: _Input, encode: Encode, tokenizer: Tokenizer, writer: CorpusWriter) -> None:
        counts, is_chat = writer.counts, isinstance(self._config, ChatData)
        mapping = self._map_for(one, tokenizer)
        with self._means.progress("tokenizing", one.size) as on_read:
            reader = self._reader(one, on_read)
            for encoded in mapping(encode, in_chunks(reader.conversations() if is_chat else reader.passages())):
                if encoded.refusal:
                    raise InputError(encoded.refusal)
                for where, fault in encoded.bad_rows:
                    reader.pass_over(where, fault)
                counts.cut, counts.dropped = counts.cut + encoded.cut, counts.dropped + encoded.dropped
                if encoded.tokens:
                    writer.add(
                        np.concatenate(encoded.tokens),
                        encoded.ends,
                        np.concatenate(encoded.trained) if is_chat else None,
                    )
        counts.skipped, counts.faults = reader.skipped, reader.faults
        if counts.tokens:
            return
        if counts.dropped:
            raise InputError(
                f"no answer begins within data.seq_len ({self._config.seq_len}), so nothing would be learned. Raise it."
            )
        if counts.skipped:
            raise InputError(f"every row is bad. The first is {counts.faults[0]}")
        raise InputError(
            f"{one.files[0] if len(one.files) == 1 else 'every file'} is empty. Name files that hold text."
        )

    def _map_for(self, one: _Input, tokenizer: Tokenizer) -> Map:
        place = self._config.prepare_on
        pays = isinstance(tokenizer, FastTokenizer) and one.size >= _CLUSTER_PAYS_FROM_BYTES
        if self._means.cluster_map and (place == "cluster" or (place == "auto" and pays)):
            return self._means.cluster_map()
        return lambda encode, chunks: map(encode, chunks)

    def _reader(self, one: _Input, on_read: Callable[[int], None]) -> Reader:
        return Reader(one.files, one.part, self._config.on_bad_row == "skip", on_read)
