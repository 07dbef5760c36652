"""Getting the data ready once, before any worker starts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import RaytrainError, TransientError, user_traceback
from raytrain.data.batches import Batches
from raytrain.data.cache import is_sound
from raytrain.data.corpus import corpora_of
from raytrain.data.samples import SampleSource
from raytrain.data.sources import kind_of
from raytrain.data.text.tokenizers import Tokenizer
from raytrain.data.tokenizing import Means
from raytrain.data.user_files import first_changed

_RESTORE_OR_START_OVER = "Restore the data and submit again to resume, or submit it as it is for a new run."


def prepare_data(experiment: Experiment, means: Means | None = None) -> DataSummary:
    """Fill the token cache, and load a first batch so that data that cannot work fails here."""
    kind = kind_of(experiment)
    data = kind.prepare(means or Means())
    with blaming(experiment, kind.blamed_key):
        identify = kind.identifier()
        source = kind.open(data)
        kind.check_sizes(data, source)
        return identify(with_sizes(experiment, data, source), source)


def with_sizes(experiment: Experiment, data: DataSummary, source: SampleSource) -> DataSummary:
    batches = Batches(source, experiment)
    first_length = _tokens_per_sample(Batches(source, experiment, ranks=experiment.train.global_batch_size))
    mean, longest = kind_of(experiment).sample_lengths(source) or (first_length, first_length)
    return replace(
        data,
        train_samples=batches.train_samples,
        val_samples=batches.val_samples,
        tokens_per_sample=mean,
        longest_sample=longest,
        is_stream=batches.is_stream,
    )


def prepare_validation(
    experiment: Experiment, means: Means, tokenizer: Tokenizer | None, description: Mapping[str, Any]
) -> tuple[SampleSource, DataSummary]:
    """With a trained model's tokenizer and labels. Training files are read only if a part of them is held out."""
    kind = kind_of(experiment)
    identify = kind.identifier()
    data = kind.tokenize(
        means, tokenizer, for_encoder_decoder=description.get("task") == "seq2seq", validation_only=True
    )
    data = replace(data, head=description.get("head", {}), processor_configs=description.get("preprocessing", {}))
    source = kind.open(data)
    return source, identify(data, source)


def check_unchanged(experiment: Experiment, data: DataSummary) -> None:
    """Each worker makes a user's dataset for itself, from whatever its files hold by then."""
    if file := first_changed(experiment, dict(data.watched)):
        raise TransientError(f"The data in {file} has changed since it was first read. {_RESTORE_OR_START_OVER}")


def renew(experiment: Experiment, data: DataSummary) -> None:
    """Make sure that workers which start now get the data that was prepared. A damaged cache is rebuilt for that."""
    check_unchanged(experiment, data)
    is_listed = all(is_sound(entry) for part in data.parts for entry in (part.train, part.val) if entry)
    if is_listed and all(is_sound(entry) for corpus in corpora_of(data.parts) for entry in corpus.entries):
        return
    again = kind_of(experiment).tokenize(Means(), None, for_encoder_decoder=data.for_encoder_decoder)
    if (again.parts, again.fingerprint) != (data.parts, data.fingerprint):
        raise TransientError(f"The token cache is damaged, and the data's files have changed. {_RESTORE_OR_START_OVER}")


def _tokens_per_sample(batches: Batches) -> int:
    try:
        first = batches.train(step=1)
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"The first batch could not be loaded:\n{user_traceback(error)}") from None
    return first.tokens() // first.size
