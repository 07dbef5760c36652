"""A Ray cluster of several nodes on this machine, with a dashboard to submit to. Every connection stays on loopback.

python cluster/local.py start --nodes 2
. .local-cluster/env
raytrain submit experiment.yaml cluster/overlays/local.yaml
python cluster/local.py stop
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from raytrain.core.quiet import quiet_environment

STARTS_WITHIN_S = 300
OBJECT_STORE_BYTES = 100 << 20


def start(state: Path, nodes: int, cpus: int, port: int) -> None:
    if holder_in(state):
        sys.exit(f"The cluster of {state} is running. Stop it first.")
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            sys.exit(f"Port {port} is in use. Choose another with --port.")
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    (state / "env").unlink(missing_ok=True)
    (state / ".gitignore").write_text("*\n")
    scratch = tempfile.mkdtemp(prefix="rt-", dir="/tmp")  # Ray's sockets need a short path
    variables = quiet_environment(cluster_home=Path(scratch, "home")) | {"RAY_TMPDIR": scratch}
    command = [
        sys.executable,
        __file__,
        "hold",
        f"--state={state}",
        f"--nodes={nodes}",
        f"--cpus={cpus}",
        f"--port={port}",
    ]
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with (state / "log").open("w") as log:
        holder = subprocess.Popen(
            command, env=inherited | variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    record = {"pid": holder.pid, "began": psutil.Process(holder.pid).create_time(), "scratch": scratch}
    (state / "holder.json").write_text(json.dumps(record))
    deadline = time.monotonic() + STARTS_WITHIN_S
    while not (state / "env").exists():
        if holder.poll() is not None or time.monotonic() > deadline:
            stop(state)
            sys.exit(f"The cluster did not start. See {state / 'log'}.")
        time.sleep(0.2)
    print(f"The cluster is at http://127.0.0.1:{port}. To use it: . {shlex.quote(str(state / 'env'))}")


def hold(state: Path, nodes: int, cpus: int, port: int) -> None:
    from ray.cluster_utils import Cluster

    small = {
        "object_store_memory": OBJECT_STORE_BYTES,
        "node_ip_address": "127.0.0.1",
        "dashboard_agent_listen_port": 0,
    }
    head = {"num_cpus": 0, "include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    cluster = Cluster(initialize_head=True, head_node_args=head | small)
    for node in range(nodes):
        cluster.add_node(num_cpus=cpus, temp_dir=f"{os.environ['RAY_TMPDIR']}/{node}", **small)
    exports = {"RAY_ADDRESS": f"http://127.0.0.1:{port}", "RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]}
    (draft := state / "draft").write_text("".join(f"export {name}={value}\n" for name, value in exports.items()))
    draft.rename(state / "env")
    signal.pause()


def stop(state: Path) -> None:
    if not (state / "holder.json").exists():
        sys.exit(f"No cluster has been started with {state}.")
    if holder := holder_in(state):
        processes = [holder, *holder.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=5)
    shutil.rmtree(json.loads((state / "holder.json").read_text())["scratch"], ignore_errors=True)
    for name in ("holder.json", "env"):
        (state / name).unlink(missing_ok=True)


def holder_in(state: Path) -> psutil.Process | None:
    """The process that was started, and no later one with its id."""
    with suppress(OSError, psutil.Error):
        record = json.loads((state / "holder.json").read_text())
        process = psutil.Process(record["pid"])
        if abs(process.create_time() - record["began"]) < 1 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["start", "stop", "hold"], metavar="start|stop")
    parser.add_argument("--nodes", type=int, default=2, help="besides the head")
    parser.add_argument("--cpus", type=int, default=1, help="on each")
    parser.add_argument("--port", type=int, default=8265, help="the dashboard's")
    parser.add_argument("--state", type=Path, default=Path(".local-cluster"), help="the folder for its token and log")
    asked = parser.parse_args()
    if asked.action == "stop":
        stop(asked.state)
    else:
        (start if asked.action == "start" else hold)(asked.state, asked.nodes, asked.cpus, asked.port)
