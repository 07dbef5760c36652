"""Serving MLflow's pages for a database."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.signals import stopping_on_signals
from raytrain.runs.trackers.mlflow import database_file, mlflow_environment

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Pages:
    url: str
    server: subprocess.Popen[bytes] | None = None

    @property
    def is_ours(self) -> bool:
        return self.server is not None

    def open_in_browser(self) -> None:
        # Without a screen, Python would start a text browser in this terminal.
        if sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
            webbrowser.open(self.url)

    def wait(self) -> None:
        if self.server and self.server.wait():
            raise RaytrainError(f"The MLflow server ended with status {self.server.returncode}.")


@contextmanager
def serving(uri: str, port: int) -> Iterator[Pages]:
    """Run a server on loopback for the length of the block, unless `uri` already is one."""
    if uri.startswith(("http://", "https://")):
        yield Pages(uri)
        return
    if (database := database_file(uri)) and not database.exists():
        raise InputError(f"There is no {database}. Submit a run first, or name the runs' folder with --storage.")
    if _is_listening(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")

    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    # In the environment, a password in the URI stays out of the process list.
    variables = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log, stopping_on_signals():
        server = subprocess.Popen(
            command, env=mlflow_environment() | variables, cwd=folder, stdout=log, stderr=log, process_group=0
        )
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RaytrainError(f"The MLflow server did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.2)
            yield Pages(f"http://{_HOST}:{port}", server)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)  # its own group: the server has a child
            server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
