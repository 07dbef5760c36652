"""The training and validation samples of each type of data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from raytrain.config.plan import DataSummary, PreparedPart
from raytrain.config.schema.data import ChatData, Files, SyntheticData, UserData
from raytrain.config.schema.experiment import Experiment
from raytrain.core import usercode
from raytrain.core.batch import IGNORE
from raytrain.core.devices import seed_generators
from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.data.corpus import Corpus
from raytrain.data.samples import Conversations, Joined, Packs, Windows, held_out_rows, padded, validation_start


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Source:
    train: Sequence[Samples]
    """Each part of the mix."""
    val: Samples
    weights: Sequence[float] = (1.0,)
    length_at: Callable[[int], int] | None = None
    """The length to which a step's sequences are cut."""
    collate: Callable[[list[Any]], Any] | None = None


def open_source(experiment: Experiment, prepared: DataSummary) -> Source:
    match experiment.data:
        case Files() as files:
            return _mixed_source(files, prepared)
        case SyntheticData() as synthetic:
            return _synthetic_source(synthetic, experiment.seed)
        case UserData() as own:
            return _user_source(own, experiment.seed)


def _mixed_source(config: Files, prepared: DataSummary) -> Source:
    pads = isinstance(config, ChatData) and not config.packing
    splits = [
        _conversations(config, part, prepared.for_encoder_decoder)
        if isinstance(config, ChatData)
        else _windows(config, part)
        for part in prepared.parts
    ]
    return Source(
        train=[train for train, _ in splits],
        val=Joined([val for _, val in splits]),
        weights=[part.weight for part in prepared.parts],
        collate=partial(padded, most=config.seq_len) if pads else None,
    )


def _windows(config: Files, part: PreparedPart) -> tuple[Samples, Samples]:
    """Validation pads its last window, so that all of its text counts."""
    train, val = Corpus(part.train), Corpus(part.val or part.train)
    boundary = len(train.tokens) if part.val else validation_start(train, config.val_fraction)
    return (
        Windows(train, range(boundary), config.seq_len, pads_the_last=False),
        Windows(val, range(0 if part.val else boundary, len(val.tokens)), config.seq_len, pads_the_last=True),
    )


def _conversations(config: ChatData, part: PreparedPart, for_encoder_decoder: bool) -> tuple[Samples, Samples]:
    corpus, other = Corpus(part.train), Corpus(part.val or part.train)
    held_out = held_out_rows(len(corpus.ends), 0 if part.val else config.val_fraction)
    train = Conversations(corpus, np.flatnonzero(~held_out), for_encoder_decoder)
    val = Conversations(
        other, np.arange(len(other.ends)) if part.val else np.flatnonzero(held_out), for_encoder_decoder
    )
    return (Packs(train, config.seq_len), Packs(val, config.seq_len)) if config.packing else (train, val)


@dataclass(frozen=True)
class RandomTokens:
    config: SyntheticData
    seed: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | dict[str, Tensor]:
        generator, length = np.random.default_rng([self.seed, index]), self.config.seq_len
        tokens = torch.from_numpy(generator.integers(self.config.vocab_size, size=length + 1))
        if not self.config.attention_mask:
            return tokens[:-1], tokens[1:]
        present = torch.arange(length) <= int(generator.integers(length // 2, length))
        return {"input_ids": tokens[:-1], "attention_mask": present.long(), "labels": tokens[1:].where(present, IGNORE)}


def _synthetic_source(config: SyntheticData, seed: int) -> Source:
    shortest = config.min_seq_len or config.seq_len

    def length_at(step: int) -> int:
        return shortest + derive_seed(seed, "length", step) % (config.seq_len - shortest + 1)

    return Source(
        train=[RandomTokens(config, derive_seed(seed, "train tokens"), config.samples)],
        val=RandomTokens(config, derive_seed(seed, "val tokens"), config.val_samples),
        length_at=length_at if config.min_seq_len else None,
    )


def _user_source(config: UserData, seed: int) -> Source:
    # A factory that shuffles or splits at random must do so alike on every rank.
    seed_generators(seed)
    made = usercode.call(config.type, config.args)
    splits = dict(made) if isinstance(made, Mapping) else {"train": made}
    if "train" not in splits or not set(splits) <= {"train", "val"}:
        raise InputError(f"{config.type} returned the keys {list(splits)}. Return `train`, and `val` if you have it.")
    if splits.get("val") is None:
        splits["val"] = ()
    for name, samples in splits.items():
        is_indexed = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
        if not is_indexed or isinstance(samples, torch.utils.data.IterableDataset):
            raise InputError(
                f"{config.type} gave a {type(samples).__name__} as its {name} data. Return a dataset with "
                "`__len__` and `__getitem__`: a step's samples are looked up by their index."
            )
    if len(splits["train"]) == 0:
        raise InputError(f"{config.type} returned no training samples. Check its `args`.")
    return Source([splits["train"]], splits["val"])
