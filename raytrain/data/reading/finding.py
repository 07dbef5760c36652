"""The files behind a source's paths, URIs or dataset."""

import json
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

from raytrain.config.schema.data import DataOrigin
from raytrain.core.errors import InputError, TransientError
from raytrain.core.hub import import_extra, raise_if_download_failed
from raytrain.core.text import first_line, listed
from raytrain.storage.files import find_files, is_byproduct, is_run_folder
from raytrain.storage.location import Location
from raytrain.storage.retrying import StoreUnavailableError, retrying


def training_files(origin: DataOrigin, excluded: Path | None) -> list[Location]:
    return _dataset_files(origin, origin.split) if origin.dataset else _files(origin.path, excluded)


def streamed_files(origin: DataOrigin, excluded: Path | None) -> list[Location]:
    """Those of a dataset stay where they are."""
    return _dataset_files(origin, origin.split, in_place=True) if origin.dataset else _files(origin.path, excluded)


def validation_files(origin: DataOrigin, excluded: Path | None, *, in_place: bool = False) -> list[Location]:
    """The `datasets` library would download all splits for the one."""
    if origin.val_split:
        return _dataset_files(origin, origin.val_split, in_place=in_place)
    return _files(origin.val_path, excluded)


def size_of(file: Location) -> int:
    return file.local.stat().st_size if file.local else file.remote_info().size


def _files(patterns: str | list[str] | None, excluded: Path | None) -> list[Location]:
    found: list[Location] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns or []:
        if "://" in pattern:
            found += _remote_files(pattern)
        else:
            files = _saved_dataset(Path(pattern), "train") or find_files([pattern], excluded)
            found += [Location(str(file)) for file in files]
    return list(dict.fromkeys(found))


def _remote_files(pattern: str) -> list[Location]:
    from fsspec.utils import glob_translate
    from pyarrow.fs import FileSelector

    base, mark, query = pattern.partition("?")
    wild = re.search(r"/([^/]*\*.*)", base)
    root = Location((base[: wild.start()] if wild else base) + mark + query)
    try:
        files, path = root.arrow()
        if not wild and root.remote_info().is_file:
            return [root]
        listing = retrying(lambda: files.get_file_info(FileSelector(path, allow_not_found=True, recursive=True)), base)
    except OSError as error:
        kind = TransientError if isinstance(error, StoreUnavailableError) else InputError
        raise kind(f"{root} cannot be listed: {first_line(error)} Check the URI and your credentials.") from None
    names = sorted(info.path.lstrip("/").removeprefix(path.lstrip("/")).lstrip("/") for info in listing if info.is_file)
    wanted = re.compile(glob_translate(wild[1]) if wild else ".*")
    if not (names := [name for name in _without_runs(names) if wanted.fullmatch(name)]):
        raise InputError(f"no file matches {Location(pattern)}. Check the URI.")
    return [Location(root.root, tuple(name.split("/"))) for name in names]


def _without_runs(names: list[str]) -> list[str]:
    """Leave out of a store's listing what a search of a folder would pass by."""
    held = defaultdict(list)
    for path in map(PurePosixPath, names):
        held[path.parent].append(path.name)
    runs = {folder for folder in held if is_run_folder(folder.name, held[folder])}
    return [
        name
        for name in names
        if runs.isdisjoint(PurePosixPath(name).parents)
        and not any(part.startswith(".") or is_byproduct(part) for part in name.split("/"))
    ]


def _saved_dataset(folder: Path, split: str) -> list[Path]:
    """The Arrow files in a folder that `save_to_disk` wrote. Any other folder has none."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            _check_split(str(folder), split, splits)
            return _saved_dataset(folder / split, "train")
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            _check_split(str(folder), split, ["train"])
            return [
                folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]
            ]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"the dataset in {folder} is damaged. Save it again.") from None
    except OSError:  # too long to be a name
        pass
    return []


def _dataset_files(origin: DataOrigin, split: str, *, in_place: bool = False) -> list[Location]:
    assert origin.dataset
    if saved := _saved_dataset(Path(origin.dataset), split):
        return [Location(str(file)) for file in saved]
    datasets = import_extra("datasets", "data.dataset")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call outside even for a folder
    try:
        loaded = (datasets.load_dataset_builder if in_place else datasets.load_dataset)(origin.dataset, origin.subset)
    except Exception as error:  # it has many kinds, all of them explained
        raise_if_download_failed(error, origin.dataset)
        raise InputError(f"datasets cannot load {origin.dataset}: {first_line(error)}") from None
    if in_place:
        _check_split(origin.dataset, split, list(map(str, loaded.config.data_files)))
        return [_located(uri) for uri in loaded.config.data_files[split]]
    _check_split(origin.dataset, split, list(loaded))
    return [Location(file["filename"]) for file in loaded[split].cache_files]


def _located(uri: str) -> Location:
    """A dataset's files share a root, and so a connection and its listings."""
    scheme, is_remote, path = uri.partition("://")
    names = path.split("/")
    return Location(f"{scheme}://{'/'.join(names[:3])}", tuple(names[3:])) if is_remote else Location(uri)


def _check_split(dataset: str, split: str, splits: list[Any]) -> None:
    if split not in splits:
        raise InputError(f"{dataset} has no split `{split}`. Set `split` and `val_split` to {listed(splits)}.")
