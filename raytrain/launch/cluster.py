"""Where a plan runs: on a private local Ray cluster, on a running one, or in this process."""

import logging
import os
import shutil
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from raytrain.core import devices
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.quiet import environment, quiet_environment
from raytrain.planner.resources import Resources

_OBJECT_STORE_BYTES = 256 << 20  # only small messages pass through it
_LONGEST_TEMP_FOLDER = 20  # Ray's sockets lie deep within it, and their paths may have 103 characters
# Nothing preempts this machine or reads Ray's own metrics, and whatever Ray's processes do is taken from the workers.
_LEAN = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_NO_CHATTER: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


def running_cluster_address() -> str | None:
    """The cluster that the user has chosen: by `RAY_ADDRESS`, or by connecting to it in this process."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "auto"
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextmanager
def local_cluster(cpus: int, gpus: int = 0) -> Iterator[Path]:
    """Start a cluster that only this process can use and that stays on loopback. Gives its scratch folder."""
    short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    scratch = Path(tempfile.mkdtemp(prefix="raytrain-", dir=None if short_enough else "/tmp"))
    variables = quiet_environment(cluster_home=scratch / "home") | {
        "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` puts packages under the real $HOME
        **_LEAN,
    }
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.callback(reread_authentication)
        daemons_home = {"HOME": variables.pop("HOME")}
        stack.enter_context(environment(variables))
        import ray

        reread_authentication()
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            with environment(daemons_home):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=str(scratch),
                    _node_ip_address="127.0.0.1",
                    **_NO_CHATTER,
                )
        except Exception as error:
            raise RaytrainError(f"The local Ray cluster did not start: {error}") from None
        yield scratch


def reread_authentication() -> None:
    """Ray reads its token once for each process, and has no public way to take a new one."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def attached_cluster(address: str) -> Iterator[Resources]:
    import ray

    if "://" in address:
        raise InputError(f"RAY_ADDRESS is {address}. Run raytrain on a node of that cluster, with RAY_ADDRESS=auto.")
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                _check_reachable(address)
                ray.init(address=address, **_NO_CHATTER)
            except Exception as error:
                raise RaytrainError(
                    f"Cannot attach to the Ray cluster at RAY_ADDRESS={address}: {error}\n"
                    "Check the address and RAY_AUTH_TOKEN, or unset RAY_ADDRESS to train on this machine."
                ) from None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield Resources(nodes, private=False, hardware=_describe_a_worker)


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _describe_a_worker(gpu: bool) -> devices.Hardware:
    """The driver may sit on a node of another kind."""
    import ray

    probe = ray.remote(num_cpus=0 if gpu else 0.001, num_gpus=0.001 if gpu else 0)(devices.describe_hardware)
    try:
        return ray.get(probe.remote(gpu), timeout=60)
    except ray.exceptions.GetTimeoutError:
        raise RaytrainError("The cluster is fully in use. Try again when `ray status` shows room.") from None
    except ray.exceptions.RayError as error:
        raise RaytrainError(f"The cluster's nodes cannot run raytrain. Install it on each.\n{error}") from None
