"""An experiment as a KubeRay `RayJob`.

The experiment and the user's files stand in the pods' annotations, which Kubernetes mounts as files. So the manifest is
one object that can be read, and nothing else has to be uploaded.
"""

import math
import re
import sysconfig
import uuid
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from raytrain.config import yaml12
from raytrain.config.layout import divisors
from raytrain.config.loader import refusal
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.config.shipping import SHIPPED
from raytrain.config.tree import dotted, leaves
from raytrain.core.digests import digest_of
from raytrain.core.errors import InputError
from raytrain.core.secrets import mask_credentials
from raytrain.core.storage import Location
from raytrain.launch.remote.bundle import EXPERIMENT_FILE, Bundle, bundle_of
from raytrain.launch.remote.needs import ELSEWHERE, is_shared
from raytrain.launch.remote.sending import check_places
from raytrain.tools.forecast import Forecast

MOUNT = "/raytrain-job"
_MOST_BYTES = 200 << 10
"""Kubernetes allows an object 256 KiB of annotations."""
_GIB, _CORES_FOR_A_GPU, _HEAD_GIB, _SAVED_BYTES_PER_S = 1 << 30, 8, 8, 5e7
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Options:
    image: str
    secret: str
    """Holds the values of the variables, under their names."""
    claim: str | None
    """The volume behind `remote.shared`."""
    workers_per_pod: int
    fresh: bool


def ray_job(experiment: Experiment, forecast: Forecast, options: Options) -> dict[str, Any]:
    bundle = _bundle(experiment, forecast)
    files, name = _as_text(bundle), _dns_name(experiment.public()["name"])
    workers, scaling = forecast.plan.degrees.workers, experiment.scaling
    runs = (experiment.sweep.max_concurrent_trials or 1) if experiment.sweep else 1
    tensor = forecast.plan.degrees.tensor
    each = max(
        size for size in divisors(workers) if size % tensor == 0 and size <= max(options.workers_per_pod, tensor)
    )
    fewest = scaling.num_workers[0] if isinstance(scaling.num_workers, list) else workers
    # A retry has the same id, and so resumes the run that the first try has begun, also after --fresh.
    job = f"{name}-{uuid.uuid4().hex[:8] if options.fresh else digest_of(files)[:8]}"
    grace = 60 + math.ceil(
        2 * forecast.estimate.step_seconds + forecast.checkpoint_bytes * each / workers / _SAVED_BYTES_PER_S
    )
    pod = _Pod(experiment, options, files, bundle.variables, job, grace)
    head = {"cpu": "2", "memory": f"{_HEAD_GIB}Gi"}
    own = {
        key: amount * each
        for key, amount in scaling.resources_per_worker.items()
        if key not in ("CPU", "GPU", "memory")
    }
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": name},
        "spec": {
            "entrypoint": f"raytrain submit {MOUNT}/{EXPERIMENT_FILE}{' --fresh' * options.fresh}",
            **({"runtimeEnvYAML": yaml12.dump({"pip": bundle.requirements})} if bundle.requirements else {}),
            "backoffLimit": min(scaling.max_failures, 2**31 - 1),
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": 120,
            "rayClusterSpec": {
                "rayVersion": version("ray"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": {
                    "serviceType": "ClusterIP",
                    "rayStartParams": {"num-cpus": "0", "disable-usage-stats": "true"},
                    "template": pod.template("head", head, shared_memory_gib=2),
                },
                "workerGroupSpecs": [
                    {
                        "groupName": "workers",
                        "replicas": runs * workers // each,
                        "minReplicas": math.ceil(fewest / each),
                        "maxReplicas": runs * workers // each,
                        **({"resources": {key: f"{amount:g}" for key, amount in own.items()}} if own else {}),
                        "rayStartParams": {},
                        "template": pod.template("worker", _worker_resources(forecast, each), 2 * each),
                    }
                ],
            },
        },
    }


@dataclass(frozen=True)
class _Pod:
    experiment: Experiment
    options: Options
    files: dict[str, str]
    variables: list[str]
    job: str
    grace_s: int

    def template(self, name: str, resources: dict[str, str], shared_memory_gib: int) -> dict[str, Any]:
        keys = {path: f"raytrain/file-{number}" for number, path in enumerate(self.files)}
        items = [
            {"path": path, "fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}} for path, key in keys.items()
        ]
        volumes: dict[str, tuple[str, dict[str, Any]]] = {
            "job": (MOUNT, {"downwardAPI": {"items": items}}),
            "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": f"{shared_memory_gib}Gi"}}),
        }
        if self.options.claim:
            claim = {"persistentVolumeClaim": {"claimName": self.options.claim}}
            volumes["shared"] = self.experiment.remote.shared[0], claim
        secrets = [
            {"name": name, "valueFrom": {"secretKeyRef": {"name": self.options.secret, "key": name}}}
            for name in self.variables
        ]
        container = {
            "name": name,
            "image": self.options.image,
            "env": [{"name": "RAYTRAIN_JOB_ID", "value": self.job}, *secrets],
            "resources": {"requests": dict(resources), "limits": dict(resources)},
            "volumeMounts": [{"name": volume, "mountPath": path} for volume, (path, _) in volumes.items()],
            "lifecycle": {"preStop": {"exec": {"command": ["raytrain", "vacate", str(self.grace_s)]}}},
        }
        return {
            "metadata": {"annotations": {keys[path]: text for path, text in self.files.items()}},
            "spec": {
                "terminationGracePeriodSeconds": self.grace_s,
                "containers": [container],
                "volumes": [{"name": volume, **source} for volume, (_, source) in volumes.items()],
            },
        }


def _worker_resources(forecast: Forecast, workers: int) -> dict[str, str]:
    """Beside a GPU the host holds a checkpoint's copy, an offloaded optimizer, and a model that is built whole."""
    plan = forecast.plan
    cores = plan.experiment.scaling.resources_per_worker.get("CPU", _CORES_FOR_A_GPU if plan.workers.gpu else 1)
    memory = 1.25 * forecast.estimate.peak_memory
    if plan.workers.gpu:
        copies = 1 + 2 * plan.experiment.performance.offload * plan.degrees.data / plan.degrees.shard
        memory = 6 * _GIB + copies * forecast.checkpoint_bytes / plan.degrees.workers
        memory += 4 * (plan.parameters or 0) * ("built_in" not in plan.description)
    resources = {
        "cpu": str(max(math.ceil(cores * workers), 1)),
        "memory": f"{2 + workers * (2 + math.ceil(memory / _GIB))}Gi",
    }
    return resources | ({"nvidia.com/gpu": str(workers)} if plan.workers.gpu else {})


def check(experiment: Experiment, options: Options) -> None:
    check_places(experiment)
    for flag, name in {"--secret": options.secret, "--claim": options.claim}.items():
        if name is not None and not _NAME.fullmatch(name):
            raise InputError(f"{flag}: `{name}` cannot name an object. Use lower-case letters, digits and dashes.")
    found = [
        Conflict((dotted(key),), "a manifest holds no credentials. Write ${env:NAME}, and keep that in the Secret.")
        for key, value in leaves(experiment.spelled())
        if isinstance(value, str) and mask_credentials(bare := re.sub(r"\$\{[^{}]*\}:?@?", "", value)) != bare
    ]
    if Location(experiment.storage).local and not is_shared(experiment, experiment.storage):
        message = "pods share no folder. Use an object store's URI, or a folder under remote.shared, with --claim."
        found.append(Conflict(("storage",), message))
    if len(experiment.remote.shared) != bool(options.claim):
        found.append(Conflict(("remote.shared",), "name one folder here, and with --claim the volume to mount there."))
    if found:
        raise refusal(experiment, *found)


def _bundle(experiment: Experiment, forecast: Forecast) -> Bundle:
    """With the workers that the pods are sized for. The image has a standard library of its own."""
    stdlib, scaling = sysconfig.get_path("stdlib"), {"use_gpu": forecast.plan.workers.gpu}
    remote = experiment.remote.model_copy(update={"shared": [*experiment.remote.shared, stdlib]})
    bundle = bundle_of(experiment.model_copy(update={"remote": remote}), _MOST_BYTES)
    bundle.settings["remote"]["shared"].pop()
    data = bundle.settings.get("data", {})
    data |= {
        key: re.sub(f"^{re.escape(stdlib)}", "${python:stdlib}", path)
        for key, path in data.items()
        if isinstance(path, str)
    }
    workers = {} if experiment.scaling.num_workers != "auto" else {"num_workers": forecast.plan.degrees.workers}
    bundle.settings["scaling"] = bundle.settings.get("scaling", {}) | scaling | workers
    return bundle


def _as_text(bundle: Bundle) -> dict[str, str]:
    texts = {}
    for path, content in bundle.contents().items():
        try:
            texts[path] = content.decode()
        except UnicodeError:
            raise InputError(
                f"{path.removeprefix(SHIPPED)} is not UTF-8 text, which is all that a manifest holds. {ELSEWHERE}"
            ) from None
    return texts


def _dns_name(name: str) -> str:
    """KubeRay adds suffixes of its own."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (plain if plain[:1].isalpha() else f"raytrain-{plain}")[:40].rstrip("-")
