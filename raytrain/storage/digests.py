"""Digests of files' content, remembered so that an unchanged file is read once."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from typing import Any, cast

from raytrain.core.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.retrying import StoreUnavailableError

_SETTLED_AFTER_S = 2
"""A file that has changed more recently could change again within one tick of its file system's clock."""


Hashing = Callable[[Sequence[Location]], Mapping[Location, str]]
"""Takes the digests of some of the files in another place than this process."""


def content_digests(files: Sequence[Location], cache: Location, elsewhere: Hashing | None = None) -> list[str]:
    notes = {file: _notes_on(file, cache) for file in files}
    known = {place: _read_notes(place) for place in set(notes.values())}
    stamps, digests = {}, dict[Location, str]()
    for file, place in notes.items():
        with _reading(file):
            stamps[file] = _settled_stamp(file)
        noted_stamp, digest = known[place].get(_name_in_notes(file), ("", ""))
        digests |= {file: digest} if stamps[file] == noted_stamp else {}
    unknown = [file for file in notes if file not in digests]
    digests |= elsewhere(unknown) if elsewhere and unknown else {}
    for file in unknown:
        with _reading(file):
            digests[file] = digests.get(file) or sha256_of(file)
        known[notes[file]] |= {_name_in_notes(file): [stamps[file], digests[file]]} if stamps[file] else {}
    for place in {notes[file] for file in unknown if stamps[file]}:
        with suppress(OSError):  # they only save time
            write_checked(place, known[place])
    return [digests[file] for file in files]


def remember_digests(written: Mapping[Location, str], cache: Location) -> None:
    """Those of all files of one folder, which the caller has just written. They then need not be read back."""
    with suppress(OSError):  # they only save time
        notes = {_name_in_notes(file): [_status(file)[0], digest] for file, digest in written.items()}
        write_checked(_notes_on(next(iter(written)), cache), notes)


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def write_checked(file: Location, mapping: dict[str, Any]) -> None:
    """Write JSON with a digest of its own, by which `read_checked` tells damage."""
    file.write(json.dumps([digest_of(mapping), mapping]).encode())


def read_checked(file: Location) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        digest, mapping = json.loads(file.read())
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return None
    return mapping if digest == digest_of(mapping) else None


class Snapshot:
    """Files as they are now, to tell later which have been written to, even if only to restore what they held."""

    def __init__(self, files: Sequence[Location], cache: Location, elsewhere: Hashing | None = None) -> None:
        self._cache, self._stamps = cache, {file: stamp_of(file) for file in files}
        self.digests = dict(zip(files, content_digests(files, cache, elsewhere), strict=True))

    def changed(self, files: Sequence[Location]) -> Location | None:
        """The first of these that has."""
        if touched := [file for file in files if stamp_of(file) != self._stamps[file]]:
            return touched[0]
        # A write within one tick of the file system's clock leaves the stamp as it was.
        pairs = zip(files, content_digests(files, self._cache), strict=True)
        return next((file for file, now in pairs if self.digests[file] != now), None)


def stamp_of(file: Location) -> str | None:
    """Differs after the file has been written to. None if it cannot be looked at."""
    try:
        return _status(file)[0]
    except StoreUnavailableError:
        raise
    except OSError:
        return None


def _notes_on(file: Location, cache: Location) -> Location:
    return cache / "digests" / f"{digest_of(str(file).rpartition('/')[0])}.json"


def _name_in_notes(file: Location) -> str:
    return digest_of(str(file))  # the path may hold a variable's value


def _read_notes(place: Location) -> dict[str, Any]:
    with suppress(OSError):
        return read_checked(place) or {}
    return {}


@contextmanager
def _reading(file: Location) -> Iterator[None]:
    try:
        yield
    except StoreUnavailableError:
        raise
    except OSError as error:
        raise InputError(f"{file}: {error.strerror or error}. Make it readable, or leave it out.") from None


def _settled_stamp(file: Location) -> str | None:
    """Changes whenever the content does."""
    stamp, changed = _status(file)
    return stamp if time.time() - changed > _SETTLED_AFTER_S else None


def _status(file: Location) -> tuple[str, float]:
    """A stamp, and the time of the last change. Unlike the time of modification, that cannot be set."""
    if file.local:
        status = file.local.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}", status.st_ctime
    info = file.remote_info()
    return f"{info.size} {info.mtime_ns}", (info.mtime_ns or float("inf")) / 1e9


def sha256_of(file: Location) -> str:
    with file.open_reader() as reader:
        return hashlib.file_digest(cast(BufferedIOBase, reader), "sha256").hexdigest()
