import compileall
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import raytrain
from raytrain.core.quiet import loopback_interface, quiet_environment

pytest.register_assert_rewrite("tests.support")

# Kept in the environment, since xdist's processes inherit what the next line sets.
_WAS_OFFLINE = os.environ.setdefault("HF_HUB_WAS_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
os.environ.update(quiet_environment(), GLOO_SOCKET_IFNAME=loopback_interface(), HF_HUB_OFFLINE="1")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray reads it on import, which some tests do before any cluster
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "RAYTRAIN_JOB_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"):
    os.environ.pop(name, None)
os.environ.update(RAY_worker_niceness="0")  # or a test that runs beside would take their cores
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def from_the_hub():
    """Downloads a model in a process of its own, since all else is offline."""

    @functools.cache
    def fetch(name):
        patterns = [
            "config.json",
            "generation_config.json",
            "model.safetensors",
            "*token*.json",
            "vocab.*",
            "merges.txt",
        ]
        script = f"import huggingface_hub as hub; hub.snapshot_download({name!r}, allow_patterns={patterns})"
        online = {**os.environ, "HF_HUB_OFFLINE": _WAS_OFFLINE}
        done = subprocess.run([sys.executable, "-c", script], env=online, capture_output=True, text=True, timeout=380)
        if done.returncode:
            pytest.skip(f"{name} cannot be downloaded here: {done.stderr.strip().splitlines()[-1]}")
        return name

    return fetch


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of the suite's thousand processes would compile the package again."""
    compileall.compile_dir(Path(raytrain.__file__).parent, quiet=2)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")
