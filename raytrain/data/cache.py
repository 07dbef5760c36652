"""Where the token cache's entries lie. They are named by their content, and never change.

An entry is a folder. Beside it lies its manifest, with a digest of each file. That is written last, so an entry that
has one is complete, also in a store, which cannot rename a finished folder into place.

Shards are mapped into memory, so they must be on a disk. With an object store as storage, the store has the lasting
copy, and each machine keeps the files that it has needed, until `node_cache` takes their room for others.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from raytrain.core.errors import InputError, TransientError
from raytrain.core.text import first_line
from raytrain.data import node_cache
from raytrain.storage.digests import content_digests, read_checked, remember_digests, write_checked
from raytrain.storage.location import Location, cache_folder, is_disk_full, user_cache_folder


class Cache:
    def __init__(self, storage: Location) -> None:
        self._on_disk = Location(str(cache_folder(storage)))
        self.location = self._on_disk if storage.local else storage / ".cache"

    def has(self, kind: str, digest: str) -> bool:
        return _is_sound(self.location / kind / digest)

    def entry(self, kind: str, digest: str, fill: Callable[[Path], None]) -> str:
        """The entry's path or URI. If there is none yet, or a damaged one, `fill` makes it in an empty folder."""
        own, lasting = self._on_disk / kind / digest, self.location / kind / digest
        if _is_sound(lasting):
            return lasting.uri
        if not lasting.local:
            node_cache.hold(_path(own))
            node_cache.make_room(_path(own.parent), needed=0)
        with _sole_writer(_path(own)):
            if not _is_sound(own):
                _build(own, fill)
            if not lasting.local:
                _upload(own, lasting)
        return lasting.uri


def is_sound(entry: str) -> bool:
    """Whether the entry's files are all there, as they were written."""
    return _is_sound(_located(entry))


def name_of(entry: str) -> str:
    return _located(entry).name


def beside(entry: str, name: str) -> str:
    """Another entry of its kind, wherever the cache has been moved to."""
    return (_located(entry).parent / name).uri


def local_file(entry: str, name: str) -> Path:
    """Fetched once on each machine, however many workers ask, and again if that copy is damaged."""
    lasting = _located(entry)
    if lasting.local:
        return lasting.local / name
    own, expected = _own_copy(lasting), {name: _manifest(lasting).get(name, "")}
    node_cache.hold(_path(own))
    with _sole_writer(file := _path(own / name)):
        if not _holds(own, expected):
            _download(lasting / name, file)
            if not _holds(own, expected):
                raise condemn(entry, name)
    return file


def is_at_hand(entry: str, name: str) -> bool:
    """Whether `local_file` would have nothing to download."""
    lasting = _located(entry)
    return bool(lasting.local) or (_own_copy(lasting) / name).exists()


def read_spans(entry: str, name: str, spans: Sequence[range]) -> list[bytes]:
    """Straight from the store, and unchecked."""
    try:
        return (_located(entry) / name).read_spans(spans)
    except FileNotFoundError:
        raise condemn(entry, name) from None


def local_folder(entry: str) -> Path:
    """With all of its files."""
    lasting = _located(entry)
    for name in () if lasting.local else _manifest(lasting):
        local_file(entry, name)
    return lasting.local or _path(_own_copy(lasting))


def condemn(entry: str, name: str) -> TransientError:
    """Have the entry made anew, since a disk can damage a file without a trace in its stamp. Gives the error."""
    lasting = _located(entry)
    with suppress(OSError):
        _manifest_file(lasting).remove()
        if not lasting.local:
            (_own_copy(lasting) / name).remove()
    return _damage_to(lasting / name)


def _damage_to(file: Location) -> TransientError:
    return TransientError(
        f"{file} is damaged or gone. Run the same command again: it rebuilds the cache, and a run resumes."
    )


def _download(source: Location, file: Path) -> None:
    """It leaves the file as it is if the store has none."""
    draft = file.with_name(f".{file.name}.draft")
    try:
        node_cache.make_room(file.parent.parent, needed=source.size())
        with source.open_reader() as reader, draft.open("wb") as target:
            shutil.copyfileobj(reader, target, 16 << 20)
        draft.replace(file)
    except OSError as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, FileNotFoundError) and not source.exists():
            return
        hint = (
            "Make room, or set XDG_CACHE_HOME to a folder on a larger disk. Then run" if is_disk_full(error) else "Run"
        )
        raise TransientError(
            f"{source} could not be downloaded to {file.parent}: {first_line(error)} {hint} the same command again."
        ) from None


def _is_sound(entry: Location) -> bool:
    manifest = read_checked(_manifest_file(entry))
    return manifest is not None and _holds(entry, manifest)


def _holds(entry: Location, expected: Mapping[str, str]) -> bool:
    try:
        return _digests(entry, list(expected)) == expected
    except InputError:
        if entry.local or not all((entry / name).exists() for name in expected):
            return False
        raise  # the store has them and refuses them, which making them anew would not mend


def _digests(entry: Location, names: list[str]) -> dict[str, str]:
    return dict(zip(names, content_digests([entry / name for name in names], entry.parent.parent), strict=True))


def _build(entry: Location, fill: Callable[[Path], None]) -> None:
    with _drafting(_path(entry)) as draft:
        fill(draft)
        _manifest_file(entry).remove()
    write_checked(_manifest_file(entry), _digests(entry, [file.name for file in entry.children()]))


def _upload(own: Location, lasting: Location) -> None:
    for name in (manifest := _manifest(own)):
        with (own / name).open_reader() as content:
            (lasting / name).upload(content)
    remember_digests({lasting / name: digest for name, digest in manifest.items()}, lasting.parent.parent)
    write_checked(_manifest_file(lasting), manifest)


def _manifest(entry: Location) -> dict[str, str]:
    if (manifest := read_checked(_manifest_file(entry))) is None:
        raise _damage_to(_manifest_file(entry))
    return manifest


def _manifest_file(entry: Location) -> Location:
    return entry.parent / f"{entry.name}.json"


def _located(entry: str) -> Location:
    """As the cache's root, the entry's kind and its digest."""
    base, mark, query = entry.partition("?") if "://" in entry else (entry, "", "")
    root, kind, digest = base.rsplit("/", 2)
    return Location(root + mark + query, (kind, digest))


def _own_copy(entry: Location) -> Location:
    return Location(str(user_cache_folder()), entry.parts[-2:])


def _path(location: Location) -> Path:
    assert location.local
    return location.local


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
