"""Connecting this process to Ray: to a private cluster that it starts, or to one that is running."""

import logging
import os
import platform
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.signals import keeping_handler
from raytrain.launch.ray_private import ignore_error_broadcasts, reread_authentication

_LONGEST_TEMP_FOLDER = 18  # Ray's sockets lie deep within it, and their paths may have 103 characters
# Nothing reads Ray's own metrics, and whatever Ray's processes do is taken from the workers.
LEAN = {
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "86400000",  # the dashboard's agent would go over every process, for no dashboard
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_prestart_worker_first_driver": "0",  # Ray Train's actors have an environment of their own, and cannot use them
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how late Ray Train sees that the workers have ended
    "RAY_preload_python_modules": "raytrain.launch.preload",
}
_NO_CHATTER: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


def running_cluster_address() -> str | None:
    """The cluster that the user has chosen: by `RAY_ADDRESS`, or by connecting to it in this process."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "auto"
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def jobs_address() -> str | None:
    """A `RAY_ADDRESS` that names a dashboard stands for --address, as it does for `ray job`."""
    address = running_cluster_address() or ""
    return address if address.startswith(("http://", "https://")) else None


@contextmanager
def local_cluster(cpus: int, gpus: int = 0) -> Iterator[Path]:
    """Start a cluster that only this process can use and that stays on loopback. Gives its scratch folder."""
    short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    scratch = Path(tempfile.mkdtemp(prefix="raytrain-", dir=None if short_enough else "/tmp"))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        variables = quiet_environment(cluster_home=scratch / "home") | LEAN
        # `pip install --user` puts packages under the real $HOME.
        daemons_only = {"HOME": variables.pop("HOME"), "PYTHONUSERBASE": site.getuserbase()}
        stack.callback(reread_authentication)
        stack.enter_context(environment(variables))
        arguments = [Path(__file__).with_name("local_cluster_process.py"), os.getpid(), scratch, cpus, gpus]
        cluster_process = subprocess.Popen(
            [sys.executable, "-P", *map(str, arguments)],
            env=os.environ | daemons_only,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(cluster_process)
        stack.callback(_dismiss, cluster_process)
        import ray.train.torch  # while the cluster starts

        answers = (
            line.split(maxsplit=1) for line in cluster_process.stdout or () if line.startswith(("address ", "error "))
        )
        kind, answer = next(answers, ("error", "its process died"))
        if kind == "error":
            raise RaytrainError(f"The local Ray cluster did not start: {answer.strip()}")
        reread_authentication()
        stack.callback(ray.shutdown)
        _connect(answer.strip(), _node_ip_address="127.0.0.1")
        yield scratch


def _dismiss(cluster_process: subprocess.Popen[str]) -> None:
    assert cluster_process.stdin
    with suppress(BrokenPipeError):  # it has died
        os.write(cluster_process.stdin.fileno(), b"\n")


@contextmanager
def attached_to(address: str) -> Iterator[None]:
    import ray

    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}. `submit` and `doctor` take a dashboard's URL, such as http://127.0.0.1:8265. "
            "For all else, run raytrain on a node of that cluster, with RAY_ADDRESS=auto."
        )
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                _check_reachable(address)
                _connect(address)
            except Exception as error:
                if found := re.search(r"Version mismatch.*?Ray: (\S+)\s+Python: (\S+)", str(error), re.DOTALL):
                    raise RaytrainError(
                        f"The cluster at {address} has Ray {found[1]} on Python {found[2]}, and this process "
                        f"Ray {ray.__version__} on Python {platform.python_version()}. Make them equal, as with "
                        f"`pip install ray=={found[1]}`, or send a job with --address, for which they may differ."
                    ) from None
                raise RaytrainError(
                    f"Cannot attach to the Ray cluster at RAY_ADDRESS={address}: {error}\n"
                    "Check the address and RAY_AUTH_TOKEN, or unset RAY_ADDRESS to train on this machine."
                ) from None
        yield


def _connect(address: str, **options: Any) -> None:
    import ray

    # Ray puts in a handler of its own, which exits, and takes `breakpoint()` over for good.
    with keeping_handler(signal.SIGTERM), environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}):
        ray.init(address=address, **_NO_CHATTER, **options)
    ignore_error_broadcasts()


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
