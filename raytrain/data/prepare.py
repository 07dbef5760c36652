"""Getting the data ready once, before any worker starts."""

import hashlib
import os
from pathlib import Path

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import SyntheticData, TextData, UserData
from raytrain.config.tree import flatten
from raytrain.core.errors import RaytrainError, user_traceback
from raytrain.core.files import find_files
from raytrain.core.storage import Location
from raytrain.data.batches import Batches
from raytrain.data.corpus import Corpus, prepare_corpus
from raytrain.data.sources import Source, open_source


def prepare_data(experiment: Experiment) -> DataSummary:
    """Fill the token cache, and load a first batch so that data that cannot work fails here."""
    with blaming(experiment, "data.path" if isinstance(experiment.data, TextData) else "data.type"):
        return _prepare(experiment)


def _prepare(experiment: Experiment) -> DataSummary:
    config = experiment.data
    corpus = _corpus(config, Location(experiment.storage)) if isinstance(config, TextData) else None
    cache = str(corpus.folder) if corpus else None
    source = open_source(experiment, cache)
    batches = Batches(source, experiment)
    tokens_per_sample = _tokens_per_sample(Batches(source, experiment, ranks=experiment.train.global_batch_size))

    vocab_size, fingerprint = None, ""
    match config:
        case TextData():
            assert corpus
            vocab_size, fingerprint = corpus.tokenizer.vocab_size, corpus.fingerprint
        case SyntheticData():
            vocab_size = config.vocab_size
            tokens_per_sample = (config.seq_len + (config.min_seq_len or config.seq_len)) // 2
        case UserData():
            fingerprint = _user_fingerprint(config, source)
    return DataSummary(batches.train_samples, batches.val_samples, tokens_per_sample, vocab_size, fingerprint, cache)


def _corpus(config: TextData, storage: Location) -> Corpus:
    files = find_files([config.path] if isinstance(config.path, str) else config.path, excluded=storage.local)
    own_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raytrain")
    cache = storage.local / ".cache" if storage.local else own_cache
    return prepare_corpus(files, config.tokenizer, cache.absolute() / "tokens")


def _tokens_per_sample(batches: Batches) -> int:
    try:
        first = batches.train(step=1)
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"The first batch could not be loaded:\n{user_traceback(error)}") from None
    return first.tokens() // first.size


def _user_fingerprint(config: UserData, source: Source) -> str:
    """What can be told of a dataset without reading it: its size, and the files that its `args` name."""
    fingerprint = hashlib.sha256(f"{len(source.train)} {len(source.val)}".encode())
    for _, value in sorted(flatten(config.args).items(), key=lambda item: str(item[0])):
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, str) and os.path.isfile(name):  # noqa: PTH113 - a Path raises on text that is too long
                with Path(name).open("rb") as file:
                    fingerprint.update(hashlib.file_digest(file, "sha256").digest())
    return fingerprint.hexdigest()
