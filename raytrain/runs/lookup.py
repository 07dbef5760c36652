"""Finding runs by what a user calls them."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from raytrain.core.errors import InputError
from raytrain.core.secrets import mask_credentials
from raytrain.core.text import did_you_mean, listed
from raytrain.runs.folder import TRIALS, Result, RunFolder, numbers_in
from raytrain.runs.receipts import receipt_for
from raytrain.storage.location import DEFAULT_STORAGE, QUESTION_MARK, Location


def name_of_run(run: str | os.PathLike[str] | Result) -> str:
    return run.path if isinstance(run, Result) else os.fspath(run)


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
    if is_a_name and (runs := folders_named(storage, name)):
        if found := [run for run in runs if not number or str(run.number) == number]:
            return found[-1]
        raise InputError(f"There is no run {named} in {storage}. {name} has {listed([r.number for r in runs], 'and')}.")

    as_path = _at_path(named)
    if as_path.exists():
        return as_path
    if runs := folders_named(as_path.storage / as_path.name, str(as_path.number)):
        return RunFolder(_split(named)[0], runs[-1].name, runs[-1].number)
    hint = did_you_mean(name, (child.name for child in storage.children())) if is_a_name else ""
    where = f" in {storage}" if is_a_name else ""
    raise InputError(
        f"There is no run {mask_credentials(named)}{where}.{hint or ' `raytrain runs` lists them.'} "
        "For one that is stored elsewhere, give the path of its folder."
    )


def split_checkpoint(named: str, storage: Location, words: Collection[str] = ()) -> tuple[str, str | None]:
    """`RUN@STEP` as its two parts, where one of the `words` may stand for the step.

    A run that is itself called `lr@5` wins, since step 5 of `lr` can also be written `lr/1@5`.
    """
    name, _, which = named.rpartition("@")
    if not name or not (which in words or re.fullmatch(r"[1-9][0-9]{0,14}", which)):
        return named, None
    with suppress(InputError, OSError):
        locate_run(named, storage)
        return named, None
    return name, which


def all_runs(storage: Location) -> list[RunFolder]:
    names = (child.name for child in storage.children() if not child.name.startswith("."))
    return [run for name in names for run in folders_named(storage, name)]


def folders_named(storage: Location, name: str) -> list[RunFolder]:
    """Oldest first, damaged ones too. Their paths are absolute, since a user's code runs in a folder of its own."""
    root = Location(str(storage.local.absolute())) if storage.local else storage
    return [run for number in numbers_in(storage / name) if (run := RunFolder(root, name, number)).exists()]


def runs_named(storage: Location, name: str) -> list[RunFolder]:
    """Oldest first, without those whose `run.json` is damaged."""
    return [run for run in folders_named(storage, name) if not run.info_damage()]


def _trial(sweep_named: str, number: str, storage: Location) -> RunFolder | None:
    """None if the first part names no sweep: a run may itself be called `trials`."""
    try:
        sweep = locate_run(sweep_named, storage)
    except InputError:
        return None
    if (trial := sweep.trial(number)).exists():
        return trial if "trial" in trial.info() else None
    if not sweep.info_damage() and sweep.is_sweep():
        raise InputError(f"{sweep} has no trial {number}. `raytrain trials` lists them.")
    return None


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
    return Location(f"{scheme}://{parent}{mark}{query}"), name.replace(QUESTION_MARK, "?")
