"""Getting the data ready once, before any worker starts."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raytrain.config.loader import blaming, refusal
from raytrain.config.plan import DataSummary
from raytrain.config.rules import Conflict
from raytrain.config.schema.data import ChatData, Files, Sequences, SyntheticData, TokenData, UserData
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import HuggingFace
from raytrain.config.tree import flatten
from raytrain.core.digests import content_digests, digest_of
from raytrain.core.errors import InputError, RaytrainError, user_traceback
from raytrain.core.hub import Repository, import_extra
from raytrain.core.storage import Location, cache_folder
from raytrain.core.text import counted
from raytrain.data.batches import Batches
from raytrain.data.corpus import Corpus, corpora_of
from raytrain.data.samples import Conversations
from raytrain.data.sources import Source, open_source
from raytrain.data.text.tokenizers import PlainTokenizer, Tokenizer
from raytrain.data.tokenizing import Means, Tokenizing

NOTHING_PREPARED = DataSummary(0, 0, 0, None, "")


def prepare_data(experiment: Experiment, means: Means | None = None) -> DataSummary:
    """Fill the token cache, and load a first batch so that data that cannot work fails here."""
    config = experiment.data
    data = (
        tokenize(experiment, means, None, for_encoder_decoder=_is_encoder_decoder(experiment))
        if isinstance(config, Files)
        else NOTHING_PREPARED
    )
    with blaming(experiment, "data.path" if isinstance(config, Files) else "data.type"):
        source = open_source(experiment, data)
        if isinstance(config, Files):
            _check_sizes(config, data, source)
        batches = Batches(source, experiment)
        mean = longest = _tokens_per_sample(Batches(source, experiment, ranks=experiment.train.global_batch_size))

    if isinstance(config, SyntheticData):
        mean = longest = (config.seq_len + (config.min_seq_len or config.seq_len)) // 2
    elif isinstance(config, UserData):
        data = replace(data, fingerprint=_user_fingerprint(config, source, Location(experiment.storage)))
    elif lengths := [part.lengths() for part in source.train if isinstance(part, Conversations)]:
        mean = round(
            sum(one.mean() * weight for one, weight in zip(lengths, source.weights, strict=True)) / sum(source.weights)
        )
        longest = min(int(max(one.max() for one in lengths)), config.seq_len)
    return replace(
        data,
        vocab_size=data.vocab_size or (config.vocab_size if isinstance(config, Sequences) else None),
        train_samples=batches.train_samples,
        val_samples=batches.val_samples,
        tokens_per_sample=mean,
        longest_sample=longest,
    )


def tokenize(
    experiment: Experiment, means: Means | None, tokenizer: Tokenizer | None, *, for_encoder_decoder: bool
) -> DataSummary:
    """What `open_source` needs. A trained model gives its `tokenizer`."""
    config = experiment.data
    assert isinstance(config, Files)
    if for_encoder_decoder and (not isinstance(config, ChatData) or config.packing or config.chat_template):
        message = (
            "an encoder-decoder model learns from prompts and completions. Use `chat`, without packing or a template."
        )
        raise refusal(experiment, Conflict(("data.packing", "data.chat_template", "data.type"), message))
    work = Tokenizing(experiment, means or Means(), for_encoder_decoder=for_encoder_decoder)
    tokenizer = tokenizer or work.tokenizer()
    parts = tuple(work.parts(tokenizer))
    corpora = corpora_of(parts)
    alphabet = tokenizer.alphabet if isinstance(tokenizer, PlainTokenizer) else None
    return replace(
        NOTHING_PREPARED,
        vocab_size=_vocabulary(experiment, config, tokenizer, corpora),
        fingerprint=digest_of(alphabet, [corpus.fingerprint for corpus in corpora], [bool(part.val) for part in parts]),
        parts=parts,
        tokenizer=str(work.stored(tokenizer)) if tokenizer else None,
        for_encoder_decoder=for_encoder_decoder,
        cautions=tuple(_cautions(config, corpora)),
    )


def _is_encoder_decoder(experiment: Experiment) -> bool:
    if not isinstance(model := experiment.model, HuggingFace):
        return False
    if model.task != "auto":
        return model.task == "seq2seq"
    with blaming(experiment, "model"):
        source = model.config if isinstance(model.config, str) else model.pretrained
        config = Repository(source, model.revision).config() if source else dict(model.config or {})  # type: ignore[arg-type]
        kinds, name = import_extra("transformers", "`type: hf`").CONFIG_MAPPING, config.get("model_type")
        kind = kinds[name] if name in kinds else None  # noqa: SIM401 - its `get` does not see what it has
        has_both = bool(config.get("is_encoder_decoder", getattr(kind, "is_encoder_decoder", False)))
        return model.task_for(config.get("architectures"), is_encoder_decoder=has_both) == "seq2seq"


def _vocabulary(experiment: Experiment, config: Files, tokenizer: Tokenizer | None, corpora: list[Corpus]) -> int:
    if not isinstance(config, TokenData):
        assert tokenizer
        return tokenizer.vocab_size
    counts = max((corpus.counts for corpus in corpora), key=lambda counts: counts.largest_id)
    limits = {
        "data.vocab_size": config.vocab_size,
        "model.vocab_size": getattr(experiment.model, "vocab_size", None),
        "data.tokenizer": tokenizer and not config.vocab_size and tokenizer.vocab_size,
    }
    for key, size in limits.items():
        if size and counts.largest_id >= size:
            message = f"{counts.largest_id_in} holds the id {counts.largest_id:,}, past this vocabulary of {size:,}."
            raise refusal(
                experiment, Conflict((key,), f"{message} Use the one that made the tokens, or check data.dtype.")
            )
    return config.vocab_size or (tokenizer.vocab_size if tokenizer else counts.largest_id + 1)


def _cautions(config: Files, corpora: list[Corpus]) -> Iterator[str]:
    counts = [corpus.counts for corpus in corpora]
    if skipped := sum(one.skipped for one in counts):
        first = next(one.faults[0] for one in counts if one.skipped)
        more = " `raytrain prepare` lists more." * (skipped > 1)
        yield f"Skipped {counted(skipped, 'bad row')}. The first is {first}{more}"
    cut, dropped = sum(one.cut for one in counts), sum(one.dropped for one in counts)
    if cut or dropped:
        rows = counted(sum(one.documents for one in counts) + dropped, "conversation")
        yield f"Of {rows}, data.seq_len ({config.seq_len}) cuts {cut:,} short, and drops {dropped:,} before any answer."


def _check_sizes(config: Files, data: DataSummary, source: Source) -> None:
    for index, (part, samples) in enumerate(zip(data.parts, source.train, strict=True)):
        if not len(samples):
            what = f"data.mix.{index}" if config.mix else "the text"
            raise InputError(
                f"{what} has {counted(len(Corpus(part.train).tokens), 'token')}, which leaves too few for one "
                f"sample of {config.seq_len:,}. Give more, or lower data.seq_len."
            )
    if config.val_fraction and not len(source.val):
        raise InputError("the data is too short to hold any of it out. Raise data.val_fraction, or set it to 0.")


def _tokens_per_sample(batches: Batches) -> int:
    try:
        first = batches.train(step=1)
    except RaytrainError:
        raise
    except Exception as error:
        raise RaytrainError(f"The first batch could not be loaded:\n{user_traceback(error)}") from None
    return first.tokens() // first.size


def _user_fingerprint(config: UserData, source: Source, storage: Location) -> str:
    """What can be told of a dataset without reading it: its size, and the files that its `args` name."""
    values = [value for _, value in sorted(flatten(config.args).items(), key=lambda item: str(item[0]))]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    # A Path raises on text that is too long to be one.
    files = [Path(name).absolute() for name in names if isinstance(name, str) and os.path.isfile(name)]  # noqa: PTH113
    digests = content_digests([Location(str(file)) for file in files], Location(str(cache_folder(storage))))
    sizes = f"{len(source.train[0])} {len(source.val)}".encode()
    return hashlib.sha256(sizes + bytes.fromhex("".join(digests))).hexdigest()
