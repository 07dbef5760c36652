"""Which run a submitted experiment belongs to."""

import platform
import subprocess
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from raytrain.config.schema.experiment import Experiment
from raytrain.core.storage import Location
from raytrain.core.text import listed
from raytrain.runs.claim import refuse_if_claimed
from raytrain.runs.documents import encode
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import Identity, code_digests, differences


@dataclass(frozen=True)
class Match:
    run: RunFolder | None
    """None if a new run must start."""
    finished: bool = False
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


def runs_named(storage: Location, name: str) -> list[RunFolder]:
    """Oldest first."""
    runs = (RunFolder(storage, name, number) for number in _numbers(storage, name))
    return [run for run in runs if run.info_file.exists()]


def find_match(experiment: Experiment, identity: Identity) -> Match:
    """The newest run of that name with the same identity."""
    runs = runs_named(Location(experiment.storage), experiment.name)
    for run in reversed(runs):
        info = run.info()
        if differences(info["identity"], identity, experiment):
            continue
        code = code_digests(experiment)
        edited = sorted(name for name in code | info["code"] if code.get(name) != info["code"].get(name))
        if info["status"] == "finished" and edited:
            return Match(None, notes=[f"Starting a new run, since {listed(edited, 'and')} changed after {run}."])
        if info["status"] == "finished":
            return Match(run, finished=True)
        refuse_if_claimed(run)
        caution = f"{listed(edited or [''], 'and')} changed since {run} last ran. It goes on with the new code."
        return Match(run, cautions=[f"{caution} --fresh starts over."] if edited else [])
    if not runs:
        return Match(None)
    changes = differences(runs[-1].info()["identity"], identity, experiment)
    return Match(None, notes=[f"Starting a new run, since this differs from {runs[-1]}:", *(f"  {c}" for c in changes)])


def create_run(experiment: Experiment, identity: Identity) -> RunFolder:
    storage = Location(experiment.storage)
    info = {"status": "running", "created": now(), "identity": identity, **provenance(experiment), "attempts": []}
    number = max(_numbers(storage, experiment.name), default=0) + 1
    while not RunFolder(storage, experiment.name, number).info_file.create(encode(info)):
        number += 1
    return RunFolder(storage, experiment.name, number)


def provenance(experiment: Experiment) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("raytrain", "torch", "ray", "mlflow")}
    return {
        "versions": {"python": platform.python_version(), **libraries},
        "git_commit": _git_commit(experiment.working_dir),
        "code": code_digests(experiment),
    }


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _numbers(storage: Location, name: str) -> list[int]:
    return sorted(int(child.name) for child in (storage / name).children() if child.name.isdecimal())


def _git_commit(folder: str) -> str | None:
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None
