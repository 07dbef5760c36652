"""Digests of files' content, remembered so that an unchanged file is read once."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress

from raytrain.core.errors import InputError
from raytrain.core.storage import Location

_SETTLED_AFTER_S = 2
"""A file that has changed more recently could change again within one tick of its file system's clock."""
_BLOCK_BYTES = 1 << 20


def content_digests(files: Sequence[Location], cache: Location) -> list[str]:
    by_folder: dict[str, list[Location]] = {}
    for file in files:
        by_folder.setdefault(str(file).rpartition("/")[0], []).append(file)
    digests: dict[Location, str] = {}
    for folder, neighbours in by_folder.items():
        digests |= _within_folder(neighbours, cache / "digests" / f"{digest_of(folder)}.json")
    return [digests[file] for file in files]


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def _within_folder(files: list[Location], notes: Location) -> dict[Location, str]:
    known: dict[str, list[str]] = {}
    with suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(notes.read()))
    found: dict[Location, str] = {}
    learned: dict[str, list[str]] = {}
    for file in files:
        try:
            stamp, (noted_stamp, digest) = _stamp(file), known.get(str(file), (None, ""))
            if stamp is None or stamp != noted_stamp:
                digest = _read_digest(file)
                learned |= {str(file): [stamp, digest]} if stamp else {}
        except OSError as error:
            raise InputError(f"{file}: {error.strerror or error}. Make it readable, or leave it out.") from None
        found[file] = digest
    if learned:
        with suppress(OSError):  # they only save time
            notes.write(json.dumps(known | learned).encode())
    return found


def _stamp(file: Location) -> str | None:
    """Changes whenever the content does. Unlike the time of modification, that of the last change cannot be set."""
    if file.local:
        status = file.local.stat()
        changed, stamp = status.st_ctime, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    else:
        info = file.remote_info()
        changed, stamp = (info.mtime_ns or float("inf")) / 1e9, f"{info.size} {info.mtime_ns}"
    return stamp if time.time() - changed > _SETTLED_AFTER_S else None


def _read_digest(file: Location) -> str:
    digest = hashlib.sha256()
    with file.open_reader() as reader:
        while block := reader.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
