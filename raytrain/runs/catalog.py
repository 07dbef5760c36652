"""Which run a submitted experiment belongs to."""

import os
import platform
import shlex
import subprocess
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from raytrain.config.plan import Start
from raytrain.config.schema.experiment import Experiment
from raytrain.core.storage import Location
from raytrain.core.text import listed
from raytrain.runs.documents import encode, now
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import Identity, code_digests, differences, only_grew, starting_at
from raytrain.runs.lookup import run_numbers, runs_named
from raytrain.runs.start import find_start


@dataclass(frozen=True)
class Match:
    identity: Identity
    start: Start | None
    """The checkpoint of another run with which it begins."""
    run: RunFolder | None = None
    """None if a new run must start."""
    finished: bool = False
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


def find_match(experiment: Experiment, identity: Identity, *, fresh: bool = False, has_one_start: bool = True) -> Match:
    """The newest run of that name with the same identity and start. A sweep's trials may each have their own start."""
    fresh = fresh and not is_retry(experiment)
    start = find_start(experiment, identity, fresh=fresh) if has_one_start else None
    new = Match(starting_at(identity, start), start)
    runs = [] if fresh else runs_named(Location(experiment.storage), experiment.name)
    for run in reversed(runs):
        info = run.info()
        if differences(info["identity"], new.identity, experiment):
            continue
        code = code_digests(experiment)
        edited = sorted(name for name in code | info["code"] if code.get(name) != info["code"].get(name))
        if info["status"] == "finished" and edited:
            return replace(new, notes=[f"Starting a new run, since {listed(edited, 'and')} changed after {run}."])
        if info["status"] == "finished":
            return replace(new, run=run, finished=True)
        run.claim.refuse_if_held(str(run))
        caution = f"{listed(edited or [''], 'and')} changed since {run} last ran. It goes on with the new code."
        return replace(new, run=run, cautions=[f"{caution} --fresh starts over."] if edited else [])
    return replace(new, notes=_why_new(runs[-1], experiment, new.identity) if runs else [])


def is_retry(experiment: Experiment) -> bool:
    """Whether a scheduler is repeating a job that has made its run, so that its `--fresh` is used up.

    Every command within one Slurm allocation has the same job id, so that counts only after a requeue.
    """
    is_repeatable = os.environ.get("RAYTRAIN_JOB_ID") or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    runs = runs_named(Location(experiment.storage), experiment.name) if is_repeatable and _job_id() else []
    return any(run.info().get("job") == _job_id() for run in runs)


def create_run(experiment: Experiment, identity: Identity, start: Start | None = None, **more: Any) -> RunFolder:
    storage, info = Location(experiment.storage), encode(first_info(experiment, identity, start) | more)
    number = max(run_numbers(storage, experiment.name), default=0) + 1
    while not RunFolder(storage, experiment.name, number).info_file.create(info):
        number += 1
    return RunFolder(storage, experiment.name, number)


def first_info(experiment: Experiment, identity: Identity, start: Start | None) -> dict[str, Any]:
    return {
        "id": uuid.uuid4().hex,
        "status": "running",
        "created": now(),
        "job": _job_id(),
        "identity": identity,
        "start": start and asdict(start),
        **provenance(experiment),
        "attempts": [],
    }


def provenance(experiment: Experiment) -> dict[str, Any]:
    libraries = {}
    for name in ("raytrain", "torch", "ray", "mlflow"):
        with suppress(PackageNotFoundError):  # the engine also runs from a checkout, and without the last two
            libraries[name] = version(name)
    return {
        "versions": {"python": platform.python_version(), **libraries},
        "last_job": _job_id(),
        "git_commit": _git_commit(experiment.working_dir),
        "code": code_digests(experiment),
    }


def _why_new(latest: RunFolder, experiment: Experiment, identity: Identity) -> list[str]:
    stored = latest.info()["identity"]
    if latest.is_sweep() != bool(experiment.sweep):
        return [f"Starting a new run, since {latest} is {'a' if latest.is_sweep() else 'no'} sweep."]
    changes = differences(stored, identity, experiment)
    notes = [f"Starting a new run, since this differs from {latest}:", *(f"  {change}" for change in changes)]
    if len(changes) == 1 and only_grew(stored, identity) and latest.checkpoints.steps():
        command = shlex.join(["raytrain", "submit", *experiment.source.arguments, "--from", str(latest)])
        notes += ["Only the length grew. To go on from that run instead:", f"  {experiment.redact(command)}"]
    return notes


def _job_id() -> str | None:
    return os.environ.get("RAYTRAIN_JOB_ID") or os.environ.get("SLURM_JOB_ID")


def _git_commit(folder: str) -> str | None:
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None
