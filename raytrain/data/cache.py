"""Where the token cache's entries lie. They are named by their content, and never change.

Shards are mapped into memory, so they must be on a disk. With an object store as storage, the store has the lasting
copy, and each machine keeps the files that it has needed.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from raytrain.core.storage import Location, cache_folder, user_cache_folder

_COMPLETE = "complete"
"""Written last, since a store cannot rename a finished folder into place."""


class Cache:
    def __init__(self, storage: Location) -> None:
        self._folder = cache_folder(storage)
        self.location = Location(str(self._folder)) if storage.local else storage / ".cache"

    def entry(
        self, kind: str, digest: str, fill: Callable[[Path], None], is_sound: Callable[[Path], bool] = Path.is_dir
    ) -> str:
        """The entry's path or URI. If there is none yet, or a damaged one, `fill` makes it in an empty folder."""
        folder, lasting = self._folder / kind / digest, self.location / kind / digest
        if not lasting.local and (lasting / _COMPLETE).exists():
            return lasting.uri
        with _sole_writer(folder):
            if not is_sound(folder):
                with _drafting(folder) as draft:
                    fill(draft)
            for file in () if lasting.local else sorted(folder.glob("[!.]*")):
                with file.open("rb") as content:
                    (lasting / file.name).upload(content)
        if not lasting.local:
            (lasting / _COMPLETE).write(b"")
        return lasting.uri


def local_file(entry: str, name: str) -> Path:
    """Fetched once on each machine, however many workers ask."""
    if folder := Location(entry).local:
        return folder / name
    file = _own_copy(entry) / name
    if not file.is_file():
        with _sole_writer(file):
            if not file.is_file():
                draft = file.with_name(f".{name}.draft")
                with (Location(entry) / name).open_reader() as source, draft.open("wb") as target:
                    shutil.copyfileobj(source, target, 16 << 20)
                draft.replace(file)
    return file


def local_folder(entry: str) -> Path:
    """With all of its files."""
    for file in () if Location(entry).local else Location(entry).children():
        if file.name != _COMPLETE:
            local_file(entry, file.name)
    return Location(entry).local or _own_copy(entry)


def _own_copy(entry: str) -> Path:
    return user_cache_folder().joinpath(*entry.partition("?")[0].split("/")[-2:])


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all. The caller is its sole builder, so other drafts are a killed one's."""
    for abandoned in folder.parent.glob(f".{folder.name}.draft-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.draft-") as scratch:
        (draft := Path(scratch, "new")).mkdir()
        yield draft
        if folder.exists():
            folder.rename(Path(scratch, "damaged"))
        draft.rename(folder)


def _sole_writer(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))
