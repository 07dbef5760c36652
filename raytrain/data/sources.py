"""The training and validation samples of each type of data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import SyntheticData, TextData, UserData
from raytrain.core import usercode
from raytrain.core.batch import IGNORE
from raytrain.core.devices import seed_generators
from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.data.corpus import Corpus
from raytrain.data.tokenizers import Tokens


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Source:
    train: Samples
    val: Samples
    length_at: Callable[[int], int] | None = None
    """The length to which a step's sequences are cut."""


def open_source(experiment: Experiment, cache: str | None) -> Source:
    match experiment.data:
        case TextData() as text:
            assert cache is not None
            return _text_source(text, Corpus(Path(cache)).tokens)
        case SyntheticData() as synthetic:
            return _synthetic_source(synthetic, experiment.seed)
        case UserData() as own:
            return _user_source(own, experiment.seed)


@dataclass(frozen=True)
class Windows:
    """Consecutive stretches of tokens, each with the tokens that follow as its target."""

    tokens: Tokens
    length: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.tokens[index * self.length : (index + 1) * self.length + 1]
        inputs, targets = np.zeros(self.length, np.int64), np.full(self.length, IGNORE, np.int64)
        inputs[: len(window) - 1], targets[: len(window) - 1] = window[:-1], window[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def _text_source(config: TextData, tokens: Tokens) -> Source:
    boundary, length = int(len(tokens) * (1 - config.val_fraction)), config.seq_len
    train, val = tokens[:boundary], tokens[boundary:]
    if len(train) <= length:
        raise InputError(
            f"the text has {len(train):,} training tokens, too few for one sample of {length:,}. "
            "Give more text, or lower data.seq_len."
        )
    if config.val_fraction and len(val) < 2:
        raise InputError("the text is too short to hold any of it out. Raise data.val_fraction, or set it to 0.")
    # Validation pads its last window, so that all of its text counts.
    val_windows = (len(val) - 2) // length + 1 if len(val) else 0
    return Source(Windows(train, length, (len(train) - 1) // length), Windows(val, length, val_windows))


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
        train=RandomTokens(config, derive_seed(seed, "train tokens"), config.samples),
        val=RandomTokens(config, derive_seed(seed, "val tokens"), config.val_samples),
        length_at=length_at,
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
    return Source(splits["train"], splits["val"])
