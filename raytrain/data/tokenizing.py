"""Filling the token cache from a `data` section's files."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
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
from raytrain.data.cache import Cache, local_folder, name_of
from raytrain.data.corpus import Corpus, CorpusWriter, Counts, cached_corpus, joined_corpus
from raytrain.data.inputs import Input, Inputs
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.finding import size_of
from raytrain.data.reading.spans import splittable_format
from raytrain.data.reading.streams import Stream
from raytrain.data.reading.token_files import copy_tokens
from raytrain.data.tasks import Map, Rows, Task, Tokenize, digests_in
from raytrain.data.text import making
from raytrain.data.text.encoding import Encode, Encoded
from raytrain.data.text.tokenizers import (
    PLAIN,
    PlainTokenizer,
    Tokenizer,
    TokenizerFiles,
    load_tokenizer,
    read_tokenizer,
    write_tokenizer,
)
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location

_CLUSTER_PAYS_FROM_BYTES, _BYTES_IN_A_TASK, _MOST_TASKS_FOR_DIGESTS = 256_000_000, 16 << 20, 256
BPE_SIZE, _BPE_LEARNS_FROM_CHARACTERS = 8192, 200_000_000

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Takes what is being done and to how many bytes, and gives a function to call with those that have been done."""


@dataclass(frozen=True)
class Means:
    """What the caller lends to the work."""

    progress: Progress = lambda _task, _total: nullcontext(lambda _done: None)
    cluster_map: Callable[..., Map] | None = None
    """Opens a cluster. With `on_gpus`, each task gets a GPU if there are any."""


Texts = Callable[[Reader], Iterator[str]]


class Tokenizing:
    def __init__(
        self, experiment: Experiment, config: Files, means: Means, *, for_encoder_decoder: bool, validation_only: bool
    ) -> None:
        self._experiment, self._config, self._means = experiment, config, means
        self.for_encoder_decoder, self.validation_only = for_encoder_decoder, validation_only
        self._cache = Cache(Location(experiment.storage))
        self.tokenizer_name, self._revision, model = config.tokenizer, None, experiment.model
        if config.tokenizer == "auto" and isinstance(model, FromHub) and (source := getattr(model, "pretrained", None)):
            self.tokenizer_name, self._revision = source, model.revision
        self.inputs = Inputs(experiment, config, self._cache, self._digests_of, validation_only=validation_only)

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
        """The cache's entry for files whose `rows` are to be encoded. Only pieces that it lacks are read."""
        pieces, encoder = one.pieces(), digest_of(vars(encode))
        digests = [self._digest_of(piece, encoder) for piece in pieces]
        lacking = {key: piece for key, piece in zip(digests, pieces, strict=True) if not self._cache.has("tokens", key)}
        size = sum(piece.size for piece in lacking.values())
        cluster = self._cluster_for(size) if lacking else None
        tasks = {key: _split_up(piece) if cluster else [Task(piece.files)] for key, piece in lacking.items()}
        mapping: Map = cluster or (lambda function, items: map(function, items))
        job = Tokenize(one.part, self._config.on_bad_row == "skip", rows, encode)
        results = mapping(job, [task for own in tasks.values() for task in own])
        with self._means.progress("tokenizing", size) if lacking else nullcontext() as on_read:
            for key, piece in lacking.items():
                own = islice(results, len(tasks[key]))
                cached_corpus(self._cache, key, token_type(tokenizer), partial(_fill, piece, own, on_read))
                deque(own, 0)  # another process may have made it meanwhile
        entry = joined_corpus(self._cache, [(self._cache.location / "tokens" / key).uri for key in digests])
        if (counts := Corpus(entry).counts).tokens:
            return entry
        for key in {*lacking, *([name_of(entry)] if pieces[1:] else [])}:
            (self._cache.location / "tokens" / key).remove()
        raise InputError(_why_no_tokens(counts, one.files, self._config.seq_len))

    def _digest_of(self, piece: Input, encoder: str) -> str:
        """An entry is found by its content, so the rows that it names may be those of a file since renamed."""
        digest = digest_of(piece.content, encoder)
        if not self._cache.has("tokens", digest):
            return digest
        counts = Corpus((self._cache.location / "tokens" / digest).uri).counts
        names, places = [Path(str(file)).name for file in piece.files], counts.cut_rows + counts.dropped_rows
        is_current = all(any(f"/{name}" in place for name in names) for place in places + counts.faults)
        return digest if is_current else digest_of(digest, names)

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

    def _cluster_for(self, size: int) -> Map | None:
        place = self._config.prepare_on
        pays = self.tokenizer_name not in ("auto", "byte", "char") and size >= _CLUSTER_PAYS_FROM_BYTES
        is_wanted = place == "cluster" or (place == "auto" and pays and self._config.type != "tokens")
        return self._means.cluster_map() if self._means.cluster_map and is_wanted else None

    def _digests_of(self, files: Sequence[Location]) -> dict[Location, str]:
        if not (cluster := self._cluster_for(sum(map(size_of, files)))):
            return {}
        each = len(files) // _MOST_TASKS_FOR_DIGESTS + 1
        tasks = [Task(files[start : start + each]) for start in range(0, len(files), each)]
        return {file: digest for own in cluster(digests_in, tasks) for some in own for file, digest in some.items()}

    def _reader(self, one: Input, on_read: Callable[[int], None]) -> Reader:
        return Reader(one.files, one.part, self._config.on_bad_row == "skip", on_read)


def token_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.vocab_size - 1)


def _split_up(piece: Input) -> list[Task]:
    """Plain text stays whole, since where it is cut follows from all that precedes."""
    if piece.files[1:] or splittable_format(piece.files[0], piece.part) in (None, "text"):
        return [Task(piece.files)]
    starts = range(0, max(piece.size, 1), _BYTES_IN_A_TASK)
    return [Task(piece.files, range(start, start + _BYTES_IN_A_TASK)) for start in starts]


def _fill(piece: Input, tasks: Iterable[Iterable[Encoded]], on_read: Any, writer: CorpusWriter) -> None:
    lines = 0
    with piece.unchanged():
        for result in chain.from_iterable(tasks):
            encoded = result.renumbered(piece.files[0], lines) if lines else result
            if encoded.refusal:
                raise InputError(encoded.refusal)
            writer.add_encoded(encoded)
            on_read(encoded.bytes_read)
            lines += encoded.lines


def _why_no_tokens(counts: Counts, files: Sequence[Location], seq_len: int) -> str:
    if counts.dropped:
        return (
            f"no answer begins within data.seq_len ({seq_len}), so nothing would be learned. "
            f"Raise it, or shorten the rows. The first is {counts.dropped_rows[0]}."
        )
    if counts.unlearned:
        return "every row is marked as not to be learned, so nothing would be. Check their weights."
    if counts.skipped:
        return f"every row is bad. The first is {counts.faults[0]}"
    return f"{files[0] if len(files) == 1 else 'every file'} is empty. Name files that hold text."


def _char_tokenizer(texts: Iterator[str], known: str) -> TokenizerFiles:
    alphabet = {"\n", *known}
    for text in texts:
        alphabet.update(text)
    return PlainTokenizer.files_for(alphabet)
