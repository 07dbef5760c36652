import compileall
import functools
import gc
import os
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import settings

import raytrain
from raytrain.core import secrets
from raytrain.core.quiet import loopback_interface, quiet_environment
from raytrain.core.signals import ENDING_SIGNALS

pytest.register_assert_rewrite("tests.support")

# Kept in the environment, since xdist's processes inherit what the next line sets.
_WAS_OFFLINE = os.environ.setdefault("HF_HUB_WAS_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
os.environ.update(quiet_environment(), GLOO_SOCKET_IFNAME=loopback_interface(), HF_HUB_OFFLINE="1")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray reads it on import, which some tests do before any cluster
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "RAYTRAIN_JOB_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"):
    os.environ.pop(name, None)
os.environ.update(RAY_worker_niceness="0")  # or a test that runs beside would take their cores
torch.set_num_threads(1)
# A shell ignores SIGINT for what it starts with `&`. Commands under test would inherit that, but not a handler.
for number in ENDING_SIGNALS:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda _number, _frame: None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_earlier_tests_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


@pytest.fixture(scope="session")
def from_the_hub():
    """Downloads a model in a process of its own, since all else is offline."""

    @functools.cache
    def fetch(name):
        patterns = [
            "config.json",
            "generation_config.json",
            "preprocessor_config.json",
            "modules.json",
            "1_Pooling/config.json",
            "model.safetensors",
            "*token*.json",
            "vocab.*",
            "merges.txt",
        ]
        script = f"import huggingface_hub as hub; hub.snapshot_download({name!r}, allow_patterns={patterns})"
        online = {**os.environ, "HF_HUB_OFFLINE": _WAS_OFFLINE}
        done = subprocess.run([sys.executable, "-c", script], env=online, capture_output=True, text=True, timeout=380)
        if done.returncode:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"{name} cannot be downloaded here: {done.stderr.strip().splitlines()[-1]}")
        return name

    return fetch


def pytest_addoption(parser):
    parser.addoption("--require-gpus", type=int, default=0, help="fail at once if there are fewer GPUs")


def pytest_configure(config):
    if (needed := config.getoption("--require-gpus")) and (found := torch.cuda.device_count()) < needed:
        raise pytest.UsageError(f"these tests need at least {needed} GPUs, and torch {torch.__version__} sees {found}.")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of the suite's thousand processes would compile the package again."""
    compileall.compile_dir(Path(raytrain.__file__).parent, quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    matrices = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            matrices[item.function, marker.args[0]].append(item)
    for (_, count), cases in matrices.items():
        # From the last, usually the hardest, in steps of the golden ratio, which fall in with no axis of a matrix.
        order = sorted(range(len(cases)), key=lambda place: (len(cases) - 1 - place) * 0.618034 % 1)
        for place in order[count:]:
            cases[place].add_marker(pytest.mark.long)


def pytest_collection_finish():
    gc.freeze()  # each full collection would go over all that has been imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that fails ends the processes that it has started. Those of its fixtures are theirs to end."""
    from tests.support.command import kill_with_descendants

    before = set(psutil.Process().children())
    try:
        return (yield)
    except BaseException:
        for process in set(psutil.Process().children()) - before:
            kill_with_descendants(process.pid)
        raise


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")
