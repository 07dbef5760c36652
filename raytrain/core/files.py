"""From the files, folders and glob patterns that a user names to a list of files."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from raytrain.core.errors import InputError
from raytrain.core.text import did_you_mean


def find_files(patterns: list[str], excluded: Path | None) -> list[Path]:
    """The files of each pattern in turn, sorted by name.

    Folders are searched without their hidden files, and without `excluded`: the runs may be stored among the data.
    """
    files = []
    for pattern in patterns:
        path = Path(pattern)
        found = [file for match in glob_matches(pattern) for file in _files_in(match, excluded)]
        if not found and path.is_dir():
            raise InputError(f"the folder {path} has no files. Put text files in it.")
        if not found:
            mend = did_you_mean(path.name, (neighbour.name for neighbour in path.parent.glob("*")))
            raise InputError(f"no file matches {path}.{mend or ' A path is relative to the file that names it.'}")
        files += found
    return list(dict.fromkeys(files))


def glob_matches(pattern: str) -> list[Path]:
    path = Path(pattern)
    if os.path.exists(path):  # noqa: PTH110 - `Path.exists` raises on a name that is too long
        return [path]
    # The part that exists is taken literally, since a folder's own name may hold brackets.
    root = next(parent for parent in path.absolute().parents if os.path.exists(parent))  # noqa: PTH110
    rest = str(path.absolute().relative_to(root))
    return sorted(root / match for match in glob.glob(rest, root_dir=root, recursive=True))  # noqa: PTH207


def _files_in(path: Path, excluded: Path | None, visited: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path != excluded and path.resolve() not in visited:
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.name != "__pycache__":
                yield from _files_in(child, excluded, visited | {path.resolve()})
