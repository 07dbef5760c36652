"""Finding runs by what a user calls them."""

import os
import re
from pathlib import Path

from raytrain.core.errors import InputError
from raytrain.core.secrets import mask_credentials
from raytrain.core.storage import DEFAULT_STORAGE, Location
from raytrain.core.text import did_you_mean, listed
from raytrain.runs.folder import TRIALS, RunFolder
from raytrain.runs.receipts import receipt_for


def locate_run(named: str, storage: Location) -> RunFolder:
    """`shakespeare` is its latest run and `shakespeare/2` that one. Either may also be given as a path or URI.

    A sweep's trial has `/trials/<number>` after that.
    """
    named = named.rstrip("/")
    if not named or "\0" in named or len(os.fsencode(max(named.split("/"), key=len))) > 255:
        raise InputError("That cannot be the name of a run. `raytrain runs` lists them.")
    if (match := re.fullmatch(rf"(.+)/{TRIALS}/([0-9]+)", named)) and (trial := _trial(match[1], match[2], storage)):
        return trial
    name, _, number = named.partition("/")
    is_a_name = not name.startswith(".") and (number.isdecimal() or "/" not in named) and name
    if is_a_name and storage == Location(DEFAULT_STORAGE) and (receipt := receipt_for(name)):
        storage = receipt.location()
    if is_a_name and (runs := runs_named(storage, name)):
        if found := [run for run in runs if not number or str(run.number) == number]:
            return found[-1]
        raise InputError(f"There is no run {named} in {storage}. {name} has {listed([r.number for r in runs], 'and')}.")

    as_path = _at_path(named)
    if as_path.info_file.exists():
        return as_path
    if runs := runs_named(as_path.storage / as_path.name, str(as_path.number)):
        return RunFolder(_split(named)[0], runs[-1].name, runs[-1].number)
    mend = did_you_mean(name, (child.name for child in storage.children())) if is_a_name else ""
    where = f" in {storage}" if is_a_name else ""
    raise InputError(
        f"There is no run {mask_credentials(named)}{where}.{mend or ' `raytrain runs` lists them.'} "
        "For one that is stored elsewhere, give the path of its folder."
    )


def all_runs(storage: Location) -> list[RunFolder]:
    names = (child.name for child in storage.children() if not child.name.startswith("."))
    return [run for name in names for run in runs_named(storage, name)]


def runs_named(storage: Location, name: str) -> list[RunFolder]:
    """Oldest first. Their paths are absolute, since a user's code runs in a folder of its own."""
    runs = (
        RunFolder(Location(str(storage.local.absolute())) if storage.local else storage, name, number)
        for number in run_numbers(storage, name)
    )
    return [run for run in runs if run.info_file.exists()]


def run_numbers(storage: Location, name: str) -> list[int]:
    return sorted(int(child.name) for child in (storage / name).children() if child.name.isdecimal())


def _trial(sweep_named: str, number: str, storage: Location) -> RunFolder | None:
    """None if the first part names no sweep: a run may itself be called `trials`."""
    try:
        sweep = locate_run(sweep_named, storage)
    except InputError:
        return None
    if sweep.is_sweep() and not sweep.trial(number).info_file.exists():
        raise InputError(f"{sweep} has no trial {number}. `raytrain trials` lists them.")
    return sweep.trial(number) if sweep.is_sweep() else None


def _at_path(path: str) -> RunFolder:
    parent, number = _split(path)
    storage, name = _split(parent.uri)
    return RunFolder(storage, name, number)


def _split(path: str) -> tuple[Location, str]:
    if "://" not in path:
        whole = Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 - `Path` raises on an unknown user
        return Location(str(whole.parent)), whole.name
    base, mark, query = path.partition("?")
    scheme, _, rest = base.partition("://")
    parent, _, name = rest.rstrip("/").rpartition("/")
    return Location(f"{scheme}://{parent}{mark}{query}"), name
