"""The checks that `raytrain doctor` runs on each node."""

import platform
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import HuggingFace
from raytrain.config.shipping import as_on_this_node
from raytrain.core import usercode
from raytrain.core.errors import InputError, RaytrainError, user_traceback
from raytrain.core.hub import Repository
from raytrain.core.text import counted, first_line, in_bytes
from raytrain.data.prepare import prepare_data
from raytrain.data.reading.finding import size_of, streamed_files, training_files, validation_files
from raytrain.diagnostics.findings import Finding
from raytrain.remote.bundle import raytrain_itself
from raytrain.runs.trackers import check_tracking
from raytrain.runs.trackers.mlflow import check_reachable, database_file, tracking_uri
from raytrain.storage.digests import digest_of
from raytrain.storage.location import Location, cache_folder
from raytrain.tensors import devices

_LIBRARIES = ("torch", "ray", "numpy", "pyarrow", "pydantic")
_LEAST_SHARED_MEMORY = 1 << 30


@dataclass(frozen=True)
class Expected:
    """What the driver has."""

    versions: dict[str, str]
    marker: Location | None
    """A file that it has written to the storage."""


def versions(experiment: Experiment) -> dict[str, str]:
    found = {"Python": ".".join(platform.python_version_tuple()[:2])}
    extras = ["transformers"] * isinstance(experiment.model, HuggingFace)
    for name in (*_LIBRARIES, *extras):
        try:
            found[name] = version(name).partition("+")[0]  # the head may have torch's CPU build
        except PackageNotFoundError:
            found[name] = "missing"
    return found | {
        "raytrain": digest_of(sorted((name, content.hex()) for name, content in raytrain_itself().items()))[:8]
    }


def examine(experiment: Experiment, expected: Expected, node: str, gpus: int, is_driver: bool) -> list[Finding]:
    """`gpus` are those that Ray counts here."""
    experiment = as_on_this_node(experiment)
    checks: dict[str, Callable[[], str]] = {
        "versions": lambda: _versions(experiment, expected),
        "devices": lambda: _devices(gpus),
        "shared memory": lambda: _shared_memory(gpus),
        "storage": lambda: _storage(experiment, expected.marker),
        "data": lambda: ", ".join(_data(experiment, is_driver)),
        "tracker": lambda: _tracker(experiment, is_driver),
    }
    return [_finding(node, name, check, is_driver) for name, check in checks.items()]


class _Doubt(RaytrainError):
    """It need not stop a run."""


def _finding(node: str, name: str, check: Callable[[], str], is_driver: bool) -> Finding:
    try:
        return Finding(node, name, "ok", check())
    except Exception as error:
        text = str(error) if isinstance(error, RaytrainError) else user_traceback(error)
        only_doubt = isinstance(error, _Doubt) or (name == "tracker" and not is_driver)  # only the driver talks to it
        return Finding(node, name, "warning" if only_doubt else "failed", text)


def _versions(experiment: Experiment, expected: Expected) -> str:
    own = versions(experiment)
    if missing := [name for name, found in own.items() if found == "missing"]:
        raise InputError(f"{missing[0]} is not installed. Put it in the image, or in remote.pip.")
    for name, found in own.items():
        if found != expected.versions[name]:
            hint = "Submit with --address, which sends it along." if name == "raytrain" else "Give all nodes one image."
            kind = InputError if name in ("Python", "torch", "ray", "raytrain") else _Doubt
            raise kind(f"{name} is {found} here, and {expected.versions[name]} on the driver. {hint}")
    return ", ".join(f"{name} {own[name]}" for name in ("Python", "torch", "ray"))


def _devices(gpus: int) -> str:
    if (seen := devices.count_gpus()) < gpus:
        raise InputError(
            f"Ray counts {counted(gpus, 'GPU')}, and torch sees {seen}. Install torch's CUDA build and a driver for it."
        )
    hardware = devices.describe_hardware(gpu=gpus > 0)
    found = f"{gpus} x" if gpus else f"{counted(devices.count_cores(), 'core')} of"
    found += f" {hardware.name}, {in_bytes(hardware.memory_bytes)}"
    if not hardware.can_compile:
        raise _Doubt(f"{found}, and no compiler, so runs are slower. Install g++, and Triton for GPUs.")
    return found


def _shared_memory(gpus: int) -> str:
    if not Path("/dev/shm").is_dir():
        return "not limited on this system"
    if (size := shutil.disk_usage("/dev/shm").total) < _LEAST_SHARED_MEMORY:
        raise (InputError if gpus > 1 else _Doubt)(
            f"/dev/shm has {in_bytes(size)}, too little for NCCL and for data loaders. Give it 2 GiB for each GPU: "
            "--shm-size in Docker, or an emptyDir of medium Memory in Kubernetes."
        )
    return in_bytes(size)


def _storage(experiment: Experiment, marker: Location | None) -> str:
    storage = Location(experiment.storage)
    try:
        storage.check_writable()
        if marker and not marker.appears():
            raise InputError(f"{storage} is not the driver's. Mount one disk there on every node, or use a URI.")
    except OSError as error:
        raise InputError(f"{storage} cannot be written to: {first_line(error)} {storage.hint}") from None
    return f"{storage} can be read and written"


def _data(experiment: Experiment, is_driver: bool) -> Iterator[str]:
    """The driver reads the files and fills the token cache. Workers read that, or run the user's dataset."""
    data, storage = experiment.data, Location(experiment.storage)
    if not Path(experiment.working_dir).is_dir():
        raise InputError(f"there is no folder {experiment.working_dir}. Submit with --address, which sends your code.")
    with usercode.working_in(experiment.working_dir):
        for reference in experiment.references().values():
            usercode.resolve(reference)
        if data.is_user_code:
            yield f"{counted(prepare_data(experiment).train_samples, 'sample')}, and a first batch loads"
    if data.parts and is_driver:
        streams = getattr(data, "stream", False)
        finders = (streamed_files if streams else training_files, partial(validation_files, in_place=streams))
        files = [file for part in data.parts for find in finders for file in find(part, storage.local)]
        with files[0].open_reader() as first:
            first.read(1)
        yield f"{counted(len(files), 'file')} of {in_bytes(sum(map(size_of, files)))}"
    if data.parts:
        yield f"{in_bytes(_room_for(cache_folder(storage)))} free for tokens"
    elif not data.is_user_code:
        yield data.type
    if pretrained := getattr(experiment.model, "pretrained", None):
        Repository(pretrained, getattr(experiment.model, "revision", None)).config()
        yield f"{pretrained} is at hand"


def _room_for(folder: Path) -> int:
    try:
        Location(str(folder)).check_writable()
    except OSError:
        raise InputError(f"{folder} cannot be written to. Set XDG_CACHE_HOME to a local disk.") from None
    return shutil.disk_usage(next(parent for parent in (folder, *folder.parents) if parent.exists())).free


def _tracker(experiment: Experiment, is_driver: bool) -> str:
    if is_driver:
        check_tracking(experiment.tracking)
    if not (mlflow := experiment.tracking.mlflow):
        return "MLflow is off"
    uri = tracking_uri(mlflow.tracking_uri, Location(experiment.storage))
    if file := database_file(uri):
        return f"MLflow's database is {file}" if is_driver else "only the driver opens MLflow's database"
    check_reachable(uri)
    return f"MLflow answers at {uri}"
