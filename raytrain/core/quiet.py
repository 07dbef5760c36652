"""The environment that keeps Ray and MLflow from calling outside this machine."""

import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def quiet_environment(cluster_home: Path | None = None) -> dict[str, str]:
    """Return the variables that switch off Ray's and MLflow's own outside calls.

    Processes that start a Ray cluster pass `cluster_home`, a private folder. The variables then also keep the cluster
    on loopback, behind a fresh token.
    """
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_ERROR_REPORTING": "false",
    }
    if cluster_home is None:
        return variables

    # Even with usage statistics off, Ray asks cloud metadata services where it runs, unless $HOME has this file.
    cluster_home.mkdir(parents=True, exist_ok=True)
    (cluster_home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return variables | {
        "HOME": str(cluster_home),
        # Otherwise Ray finds the node's address by opening a socket towards a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        # In the environment, not in a file: workers get the real $HOME back and would look for it there.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": loopback_interface(),
        "NCCL_SOCKET_IFNAME": loopback_interface(),
    }


def loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
