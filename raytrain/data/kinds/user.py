"""A user's own dataset."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, PreparedPart
from raytrain.config.schema.data import UserData
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.data.cache import Cache
from raytrain.data.corpus import Corpus, corpora_of
from raytrain.data.iterables import IterableBuffers, is_iterable_only
from raytrain.data.kinds.base import NOTHING_PREPARED, DataKind, Identify
from raytrain.data.ray_datasets import CachedRows, cached_rows, is_ray_dataset
from raytrain.data.samples import SampleSource
from raytrain.data.streaming import SampleStream
from raytrain.data.text.tokenizers import Tokenizer
from raytrain.data.tokenizing import Means
from raytrain.data.user_files import UserFiles
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location
from raytrain.tensors.devices import seed_generators

_MOST_HELD = 100_000


class UserKind(DataKind[UserData]):
    def prepare(self, means: Means) -> DataSummary:
        return self.tokenize(means, None, for_encoder_decoder=False)

    def tokenize(self, means: Means, tokenizer: Tokenizer | None, **_options: bool) -> DataSummary:
        """Code that uses Ray Data would start a cluster of its own, one that calls outside, unless there is one."""
        if not usercode.imports(self.config.type, Path(self.experiment.working_dir), "ray"):
            return NOTHING_PREPARED
        if means.cluster_map:
            means.cluster_map()
        with blaming(self.experiment, self.blamed_key):
            splits = self._splits()
            if not any(are_rays := list(map(is_ray_dataset, splits.values()))):
                return NOTHING_PREPARED
            if not all(are_rays):
                raise InputError(f"{self.config.type} must make both `train` and `val` with Ray Data, or neither.")
            entries = {name: cached_rows(one, Cache(Location(self.experiment.storage))) for name, one in splits.items()}
        fingerprint = digest_of([Corpus(entry).fingerprint for entry in entries.values()])
        parts = (PreparedPart(entries["train"], entries.get("val"), 1.0),)
        warnings = ["A Ray Data dataset is run once before step 1, and kept in the cache."] * (
            self.config.stream is True
        )
        return replace(
            NOTHING_PREPARED, fingerprint=fingerprint, val_fingerprint=fingerprint, parts=parts, warnings=(*warnings,)
        )

    def open(self, prepared: DataSummary) -> SampleSource:
        if prepared.parts:
            train, *val = map(CachedRows, corpora_of(prepared.parts))
            splits: dict[str, Any] = {"train": train, "val": val[0] if val else ()}
        else:
            splits = {"val": ()} | {name: self._samples(name, one) for name, one in self._splits().items()}
        if len(splits["train"]) == 0:
            raise InputError(f"{self.config.type} returned no training samples. Check its `args`.")
        return SampleSource([splits["train"]], splits["val"])

    def _splits(self) -> dict[str, Any]:
        # A factory that shuffles or splits at random must do so alike on every rank.
        seed_generators(self.experiment.seed)
        made = usercode.call(self.config.type, self.config.args)
        splits = dict(made) if isinstance(made, Mapping) else {"train": made}
        if "train" not in splits or not set(splits) <= {"train", "val"}:
            raise InputError(
                f"{self.config.type} returned the keys {list(splits)}. Return `train`, and `val` if you have it."
            )
        return {name: one for name, one in splits.items() if one is not None or name == "train"}

    def _samples(self, name: str, dataset: Any) -> Any:
        config, seed, is_iterable = self.config, self.experiment.seed, is_iterable_only(dataset)
        gave = f"{config.type} gave a {type(dataset).__name__} as its {name} data."
        if not is_iterable and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(f"{gave} Return a dataset with `__len__` and `__getitem__`, or an `IterableDataset`.")
        if name == "train" and config.stream not in ("auto", is_iterable):
            raise InputError(f"{gave} That is {'a' if is_iterable else 'no'} stream. Remove data.stream.")
        if not is_iterable:
            return dataset
        buffers = IterableBuffers(dataset, derive_seed(seed, name))
        if name == "train":
            identity = digest_of(Path(config.type).name, config.args, seed, config.shuffle)
            return SampleStream(buffers, identity, seed, shuffle=config.shuffle, reads_ahead=False)
        most = self.experiment.eval.max_samples
        if len(samples := list(islice(buffers.samples(0), most or _MOST_HELD + 1))) > (most or _MOST_HELD):
            raise InputError(f"{gave} It is held in memory, and has over {_MOST_HELD:,} samples. Set eval.max_samples.")
        return samples

    def identifier(self) -> Identify:
        """It is known by its length and its files."""
        files = UserFiles(self.experiment, self.config)

        def identify(prepared: DataSummary, source: SampleSource) -> DataSummary:
            if prepared.parts:
                return prepared
            fingerprint, watched = files.identify(len(source.train[0]), len(source.val))
            return replace(
                prepared, fingerprint=fingerprint, val_fingerprint=fingerprint, watched=tuple(watched.items())
            )

        return identify
