"""From an experiment to a job on a cluster."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from raytrain.config.loader import check, refusal
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import InputError
from raytrain.core.text import counted, in_bytes, listed
from raytrain.launch.env_vars import literal_env_vars
from raytrain.launch.ray_private import SUPPORTED_VERSIONS
from raytrain.launch.view import View
from raytrain.remote.bundle import Bundle, bundle_of, raytrain_itself, zipped
from raytrain.remote.needs import is_shared
from raytrain.runs.receipts import Receipt
from raytrain.runs.trackers.mlflow import database_file
from raytrain.storage.location import Location

if TYPE_CHECKING:
    from raytrain.remote.jobs_api import JobsApi

MOST_BYTES = 100 << 20
NAME, STORAGE, ORDER = "raytrain.name", "raytrain.storage", "RAYTRAIN_ORDER"
_FILES_LISTED, _STOP_WAIT_S = 12, 1800
# Ray runs the command in a shell, where `python` need not be the one that runs Ray. Each of the job's Ray processes
# imports this file from the bundle, and the one that starts the shell passes the variable on.
_FIND_PYTHON = b'import os, sys\n\nos.environ["RAYTRAIN_PYTHON"] = sys.executable\n'
_ENTRYPOINT = 'exec "${RAYTRAIN_PYTHON:-python}" -P -m raytrain drive'


@dataclass(frozen=True)
class Order:
    """What the job is to do. It travels beside the bundle, so that an unchanged bundle is unpacked once."""

    command: Literal["submit", "doctor"]
    fresh: bool = False
    marker: str | None = None
    """A file that the job must find, if its storage is the folder that the sender means."""


def send(
    experiment: Experiment, api: "JobsApi", view: View, command: Literal["submit", "doctor"], *, fresh: bool
) -> Receipt:
    check(experiment)
    check_places(experiment)
    bundle = bundle_of(experiment, MOST_BYTES)
    if unset := [name for name in bundle.variables if name not in os.environ]:
        raise refusal(experiment, Conflict(("remote.env",), f"{unset[0]} is not set here. Set it, or remove it."))
    _check_version(api.address, their_ray := api.ray_version())
    for warning in _warnings(experiment, their_ray):
        view.warn(warning)

    own = raytrain_itself()
    view.uploading(list(_listing(bundle, sum(map(len, own.values())))))
    public = experiment.public()
    job = f"{re.sub(r'[^A-Za-z0-9]+', '-', public['name'])[:40].strip('-') or 'raytrain'}-{uuid.uuid4().hex[:8]}"
    variables = {name: os.environ[name] for name in bundle.variables} | {
        ORDER: json.dumps(asdict(Order(command, fresh, _marker(experiment, job)))),
        "RAYTRAIN_JOB_ID": job,
        "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S),  # Ray would kill it after 3, in the middle of saving
    }
    # pip would fill these in itself, but from the values as they are escaped for Ray.
    packages = [
        re.sub(r"\$\{(\w+)\}", lambda name: variables.get(name[1], name[0]), line) for line in bundle.requirements
    ]
    runtime_env = {
        # A node unpacks a `working_dir` anew, under the feet of another node's driver if they share a temporary folder.
        "py_modules": [api.upload(zipped(bundle.contents() | own | {"sitecustomize.py": _FIND_PYTHON}))],
        "env_vars": literal_env_vars(variables),
        **({"pip": {"packages": packages, "pip_check": False}} if packages else {}),
    }
    metadata = {NAME: public["name"], STORAGE: public["storage"]} if command == "submit" else {}
    api.client.submit_job(submission_id=job, entrypoint=_ENTRYPOINT, runtime_env=runtime_env, metadata=metadata)
    return Receipt(experiment.name, api.address, job, public["storage"])


def check_marker(experiment: Experiment, order: Order) -> None:
    """On the cluster."""
    if not order.marker:
        return
    if not (marker := Location(experiment.storage) / order.marker).exists():
        message = (
            f"the cluster does not see {experiment.storage} of the machine that sent the job. Use an object store's "
            "URI, or a folder that every node mounts, and name that in remote.shared too."
        )
        raise refusal(experiment, Conflict(("storage",), message))
    marker.remove()


def remove_marker(experiment: Experiment, job: str) -> None:
    """On the sender, if the job has not."""
    if Location(experiment.storage).local:
        with suppress(OSError):
            (Location(experiment.storage) / f".{job}").remove()


def _marker(experiment: Experiment, job: str) -> str | None:
    if not Location(experiment.storage).local or is_shared(experiment, experiment.storage):
        return None
    try:
        (Location(experiment.storage) / f".{job}").write(b"")
    except OSError as error:
        message = f"it cannot be written to here ({error.strerror}). If it is the cluster's, name it in remote.shared."
        raise refusal(experiment, Conflict(("storage",), message)) from None
    return f".{job}"


def check_places(experiment: Experiment) -> None:
    """What is neither sent along nor in the storage would be looked for, or made, on the cluster's own disk."""
    mlflow, start = experiment.tracking.mlflow, experiment.start_from
    database = database_file(mlflow.tracking_uri) if mlflow and mlflow.tracking_uri else None
    source = Path(start.run).absolute() if start and (start.run.startswith("/") or Path(start.run).is_dir()) else None
    for key, path in {"tracking.mlflow.tracking_uri": database, "start_from.run": source}.items():
        if path and not is_shared(experiment, str(path)) and not path.is_relative_to(experiment.storage):
            hint = "Use a server's URI" if path is database else "Copy the run into the storage, and give its name"
            message = f"{path} is on this machine. {hint}, or name its folder in remote.shared."
            raise refusal(experiment, Conflict((key,), message))


def _check_version(address: str, their_ray: str) -> None:
    """raytrain uses some of Ray's internals, which may be others in any other release."""
    if ".".join(their_ray.split(".")[:2]) not in SUPPORTED_VERSIONS:
        raise InputError(
            f"The cluster at {address} has Ray {their_ray[:40]}, and this machine {version('ray')}. "
            f"This raytrain runs on Ray {listed(SUPPORTED_VERSIONS)}. Use a cluster that has one of those."
        )


def _warnings(experiment: Experiment, their_ray: str) -> Iterator[str]:
    if their_ray.split(".")[:2] != version("ray").split(".")[:2]:
        yield f"The cluster has Ray {their_ray}, and this machine {version('ray')}. The job runs on the cluster's."
    mlflow, variable = experiment.tracking.mlflow, "MLFLOW_TRACKING_URI"
    if mlflow and not mlflow.tracking_uri and variable in os.environ and variable not in experiment.remote.env:
        yield f"Your {variable} stays here. To use it, name it in remote.env, or set tracking.mlflow.tracking_uri."


def _listing(bundle: Bundle, own_bytes: int) -> Iterator[str]:
    yield f"the resolved experiment, and raytrain itself ({in_bytes(own_bytes)})"
    for file in bundle.files[:_FILES_LISTED]:
        name = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        yield f"{name} ({in_bytes(file.stat().st_size)})"
    if more := bundle.files[_FILES_LISTED:]:
        yield f"{counted(len(more), 'more file')} ({in_bytes(sum(file.stat().st_size for file in more))})"
    if bundle.variables:
        yield f"the value{'s' * (len(bundle.variables) > 1)} of {listed(bundle.variables, 'and')}"
    if bundle.requirements:
        yield f"{counted(len(bundle.requirements), 'line')} for pip"
