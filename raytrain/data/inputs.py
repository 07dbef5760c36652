"""The files of each source, with those for validation kept out of training."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations

from raytrain.config.loader import blaming, refusal
from raytrain.config.rules import Conflict
from raytrain.config.schema.data import MixPart, Sources
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import InputError
from raytrain.core.text import counted
from raytrain.data.cache import Cache
from raytrain.data.corpus import FORMAT
from raytrain.data.reading.finding import size_of, training_files, validation_files
from raytrain.data.reading.streams import Stream
from raytrain.storage.digests import Snapshot, digest_of
from raytrain.storage.location import Location

_EMPTY = hashlib.sha256().hexdigest()
_SLIGHT_SHARE = 0.01


@dataclass(frozen=True)
class Input:
    key: str
    """That of the experiment which names it."""
    part: MixPart
    files: Sequence[Location]
    digests: Sequence[str]
    content: str
    """A digest of the files and of how they are read."""
    snapshot: Snapshot

    @property
    def size(self) -> int:
        return sum(map(size_of, self.files))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """What is read within the block goes into the cache under `content`, so it must be what that was taken of."""
        try:
            yield
        except (InputError, OSError):
            self._refuse_if_changed()  # a row that was cut off is not the cause
            raise
        self._refuse_if_changed()

    def _refuse_if_changed(self) -> None:
        if file := self.snapshot.changed():
            raise InputError(f"{file} changed while it was being read. Run this again when nothing writes to it.")


class Inputs:
    """Files are told apart by their content, so that no link to a validation file, or copy of it, is trained on."""

    def __init__(self, experiment: Experiment, config: Sources, cache: Cache, *, validation_only: bool) -> None:
        self._experiment, self._config, self._cache = experiment, config, cache
        self.warnings: list[str] = []
        validation = [self._validation(index, part) for index, part in enumerate(self._config.parts)]
        self._held_out = {
            digest: file for one in validation if one for file, digest in zip(one.files, one.digests, strict=True)
        }
        self.parts = [
            (val if val and validation_only else self._training(index, part, val), val)
            for index, (part, val) in enumerate(zip(self._config.parts, validation, strict=True))
        ]
        """For each source, its input for training and any for validation."""
        if not validation_only:
            self._check_parts_hold_out_alike()

    def _validation(self, index: int, part: MixPart) -> Input | None:
        key = self._key(index, "val_split" if part.val_split else "val_path")
        with blaming(self._experiment, key):
            files = validation_files(part, Location(self._experiment.storage).local)
            snapshot = Snapshot(files, self._cache.location)
            return self._input(key, part, dict(zip(files, snapshot.digests, strict=True)), snapshot) if files else None

    def _training(self, index: int, part: MixPart, val: Input | None) -> Input:
        key = self._key(index, "dataset" if part.dataset else "path")
        with blaming(self._experiment, key):
            files = training_files(part, Location(self._experiment.storage).local)
            snapshot = Snapshot(files, self._cache.location)
            found = dict(zip(files, snapshot.digests, strict=True))
            if val and len(val.files) == len(files) and all(map(_is_same_file, files, val.files)):
                self.warnings.append(
                    f"{val.key} names the very files of {key}, so val/loss is that of the training data."
                )
                return self._input(key, part, found, snapshot)
            twins = {file: self._held_out[digest] for file, digest in found.items() if self._is_held_out(digest)}
            if len(twins) == len(found):
                raise InputError(
                    f"nothing is left to train on, since {_as_validation(*next(iter(twins.items())))}. "
                    "Name other files to validate on, or none, so that data.val_fraction holds out a part."
                )
        if copies := [pair for pair in twins.items() if not _is_same_file(*pair)]:
            self.warnings.append(f"Left {counted(len(copies), 'file')} out of training: {_as_validation(*copies[0])}.")
        return self._input(key, part, {file: digest for file, digest in found.items() if file not in twins}, snapshot)

    def _is_held_out(self, digest: str) -> bool:
        return digest in self._held_out and digest != _EMPTY

    def _check_parts_hold_out_alike(self) -> None:
        """Two parts of a mix that share a file would each train on what the other holds out of it."""
        for (one, its_val), (other, others_val) in combinations(self.parts if self._config.val_fraction else [], 2):
            splits_alike = one.digests == other.digests and not its_val and not others_val
            if (its_val and others_val) or splits_alike or one.part.columns != other.part.columns:
                continue
            if file := _shared_file(one, other):
                message = (
                    f"{one.key} has the data of {file} too, so one part would train on what the other holds out. "
                    "Leave it out of one, give both a val_path, or set data.val_fraction to 0."
                )
                raise refusal(self._experiment, Conflict((other.key,), message))

    def _input(self, key: str, part: MixPart, found: dict[Location, str], snapshot: Snapshot) -> Input:
        digests, endings = list(found.values()), [Stream(file).ending for file in found]
        reading = [self._config.type, self._config.on_bad_row, part.format, part.encoding, part.columns]
        return Input(key, part, list(found), digests, digest_of(FORMAT, digests, endings, reading), snapshot)

    def _key(self, index: int, name: str) -> str:
        return f"data.mix.{index}.{name}" if self._config.mix else f"data.{name}"


def _shared_file(one: Input, other: Input) -> Location | None:
    """A file of both, or a copy, unless the copies are as slight as the licence that two projects have in common."""
    ones = dict(zip(one.digests, one.files, strict=True))
    pairs = zip(other.files, other.digests, strict=True)
    twins = {file: ones[digest] for file, digest in pairs if digest in ones and digest != _EMPTY}
    if twins and sum(map(size_of, twins)) > _SLIGHT_SHARE * min(one.size, other.size):
        return next(iter(twins))
    return next((file for file, twin in twins.items() if _is_same_file(file, twin)), None)


def _is_same_file(one: Location, other: Location) -> bool:
    return one.local.samefile(other.local) if one.local and other.local else one.uri == other.uri


def _as_validation(file: Location, held_out: Location) -> str:
    return f"{file} is {'a' if _is_same_file(file, held_out) else f'a copy of {held_out}, a'} validation file"
