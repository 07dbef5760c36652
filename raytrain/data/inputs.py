"""The files of each source, with those for validation kept out of training."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from raytrain.storage.digests import Hashing, Snapshot, digest_of
from raytrain.storage.location import Location

_EMPTY = hashlib.sha256().hexdigest()
_SLIGHT_SHARE = 0.01
_FILES_THAT_STAY_APART, _SMALL_FILE_BYTES = 256, 4 << 20


@dataclass(frozen=True)
class Input:
    key: str
    """That of the experiment which names it."""
    part: MixPart
    files: Sequence[Location]
    reading: tuple[object, ...]
    """The settings that decide what is read from them."""
    snapshot: Snapshot

    @property
    def digests(self) -> list[str]:
        return [self.snapshot.digests[file] for file in self.files]

    @property
    def content(self) -> str:
        """A digest of the files and of how they are read."""
        return digest_of(FORMAT, self.digests, [Stream(file).ending for file in self.files], self.reading)

    def pieces(self) -> list["Input"]:
        """Each is cached by itself. Of very many files, small neighbours share one.

        Their content decides where a piece ends, so that a file which is added changes no other piece.
        """
        files_in_each, groups = 1 << (len(self.files) // _FILES_THAT_STAY_APART).bit_length(), [list[Location]()]
        for file, digest in zip(self.files, self.digests, strict=True):
            if files_in_each > 1 and size_of(file) >= _SMALL_FILE_BYTES:
                groups += [[file], []]
            else:
                groups[-1].append(file)
                groups += [[]] * (int(digest, 16) % files_in_each == 0)
        return [replace(self, files=files) for files in groups if files]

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
        if file := self.snapshot.changed(self.files):
            raise InputError(f"{file} changed while it was being read. Run this again when nothing writes to it.")


class Inputs:
    """Files are told apart by their content, so that no link to a validation file, or copy of it, is trained on."""

    def __init__(
        self, experiment: Experiment, config: Sources, cache: Cache, hashing: Hashing | None, *, validation_only: bool
    ) -> None:
        self._experiment, self._config, self._validation_only = experiment, config, validation_only
        self._snapshot = partial(Snapshot, cache=cache.location, elsewhere=hashing)
        self.warnings: list[str] = []
        self.validation = [self._validation(index, part) for index, part in enumerate(config.parts)]
        self._held_out = {
            digest: file for one in self.validation if one for file, digest in one.snapshot.digests.items()
        }

    @cached_property
    def parts(self) -> list[tuple[Input, Input | None]]:
        """For each source, its input for training and any for validation."""
        parts = [
            (val if val and self._validation_only else self._training(index, part, val), val)
            for index, (part, val) in enumerate(zip(self._config.parts, self.validation, strict=True))
        ]
        if not self._validation_only:
            self._check_parts_hold_out_alike(parts)
        return parts

    def without_validation_files(self, sizes: dict[Location, int]) -> dict[Location, int]:
        """For files that are not to be read whole, as only those are that have a validation file's size."""
        suspicious = set(map(size_of, self._held_out.values()))
        digests = self._snapshot([file for file, size in sizes.items() if size in suspicious]).digests
        return {file: size for file, size in sizes.items() if not self._is_held_out(digests.get(file, ""))}

    def _validation(self, index: int, part: MixPart) -> Input | None:
        key = self._config.key_of(index, "val_split" if part.val_split else "val_path")
        with blaming(self._experiment, key):
            in_place = getattr(self._config, "stream", False)
            files = validation_files(part, Location(self._experiment.storage).local, in_place=in_place)
            return self._input(key, part, files, self._snapshot(files)) if files else None

    def _training(self, index: int, part: MixPart, val: Input | None) -> Input:
        key = self._config.key_of(index, "dataset" if part.dataset else "path")
        with blaming(self._experiment, key):
            files = training_files(part, Location(self._experiment.storage).local)
            found = (snapshot := self._snapshot(files)).digests
            if val and len(val.files) == len(files) and all(map(_is_same_file, files, val.files)):
                self.warnings.append(
                    f"{val.key} names the very files of {key}, so val/loss is that of the training data."
                )
                return self._input(key, part, files, snapshot)
            twins = {file: self._held_out[digest] for file, digest in found.items() if self._is_held_out(digest)}
            if len(twins) == len(found):
                raise InputError(
                    f"nothing is left to train on, since {_as_validation(*next(iter(twins.items())))}. "
                    "Name other files to validate on, or none, so that data.val_fraction holds out a part."
                )
        if copies := [pair for pair in twins.items() if not _is_same_file(*pair)]:
            self.warnings.append(f"Left {counted(len(copies), 'file')} out of training: {_as_validation(*copies[0])}.")
        return self._input(key, part, [file for file in files if file not in twins], snapshot)

    def _is_held_out(self, digest: str) -> bool:
        return digest in self._held_out and digest != _EMPTY

    def _check_parts_hold_out_alike(self, parts: list[tuple[Input, Input | None]]) -> None:
        """Two parts of a mix that share a file would each train on what the other holds out of it."""
        for (one, its_val), (other, others_val) in combinations(parts if self._config.val_fraction else [], 2):
            splits_alike = one.digests == other.digests and not its_val and not others_val
            if (its_val and others_val) or splits_alike or one.part.columns != other.part.columns:
                continue
            if file := _shared_file(one, other):
                message = (
                    f"{one.key} has the data of {file} too, so one part would train on what the other holds out. "
                    "Leave it out of one, give both a val_path, or set data.val_fraction to 0."
                )
                raise refusal(self._experiment, Conflict((other.key,), message))

    def _input(self, key: str, part: MixPart, files: list[Location], snapshot: Snapshot) -> Input:
        reading = (self._config.type, self._config.on_bad_row, part.format, part.encoding, part.columns)
        return Input(key, part, files, reading, snapshot)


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
