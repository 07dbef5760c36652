import os

import pytest
import torch
from hypothesis import settings

from raytrain.core.quiet import loopback_interface, quiet_environment

pytest.register_assert_rewrite("tests.support")

os.environ.update(quiet_environment(), GLOO_SOCKET_IFNAME=loopback_interface(), HF_HUB_OFFLINE="1")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray reads it on import, which some tests do before any cluster
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "RAYTRAIN_JOB_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"):
    os.environ.pop(name, None)
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")
