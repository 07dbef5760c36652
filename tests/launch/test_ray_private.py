"""Ray's internals are as `launch/ray_private.py` expects. What needs several nodes is in test_nodes.py."""

import inspect
import re
import time
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import raytrain
from raytrain.launch import connection, ray_private
from raytrain.launch.connection import local_cluster
from tests.support.command import wait_until


def test_no_other_module_names_rays_internals():
    private = re.compile(r"\bray(\.\w+)*\.(_[a-z]\w+|experimental|core\.generated|autoscaler\.v2|dashboard)\b")
    sources = Path(raytrain.__file__).parent.rglob("*.py")
    assert [source.name for source in sources if private.search(source.read_text())] == ["ray_private.py"]


@pytest.mark.ray
def test_a_cluster_tells_its_nodes_and_their_placement_groups():
    import ray

    with local_cluster(cpus=2):
        (node,) = ray.nodes()
        assert ray_private.is_head(node["Resources"])
        assert (ray_private.draining_nodes(), ray_private.pending_nodes()) == (set(), 0)
        assert not ray_private.autoscaler_refuses_requests()
        assert not ray_private.holds_placement_group(ray_private.free_resources()[node["NodeID"]])
        ray.util.placement_group([{"CPU": 1}])
        wait_until(lambda: ray_private.holds_placement_group(ray_private.free_resources()[node["NodeID"]]))
        assert ray_private.free_resources()[node["NodeID"]]["CPU"] == 1
        ray_private.drain_node(node["NodeID"], time.time() + 600)
        assert wait_until(ray_private.draining_nodes) == {node["NodeID"]}


def test_ray_train_has_the_hooks_that_report_a_fit():
    callback = ray_private.reporting_callback(None)
    hooks = [name for name in vars(type(callback)) if name.startswith("after_")]
    assert [any(hasattr(base, hook) for base in type(callback).__bases__) for hook in hooks] == [True, True]


def test_ray_train_has_the_parts_that_the_lean_trainer_replaces():
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    assert issubclass(ray_private.lean_trainer(has_dashboard=False), TorchTrainer)
    assert "self._initialize_and_run_controller(" in inspect.getsource(TorchTrainer.fit)
    assert "self._maybe_send_resource_request()" in inspect.getsource(FixedScalingPolicy)


def test_tune_hands_no_credentials_to_a_trials_runtime_environment(monkeypatch):
    from ray.tune import Trainable
    from ray.tune.execution.class_cache import _ActorClassCache

    def handed_on():
        return _ActorClassCache().get(type("trial", (Trainable,), {}))._default_options["runtime_env"]["env_vars"]

    keys = {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
    for key in keys:
        monkeypatch.setenv(key, "secret")
    with ray_private.tune_without_credentials():
        assert not keys & set(handed_on())
    assert keys <= set(handed_on())


def test_a_scheduler_may_set_a_trials_status():
    from ray.tune.execution.tune_controller import TuneController

    assert list(inspect.signature(TuneController._set_trial_status).parameters) == ["self", "trial", "status"]


def test_the_jobs_client_makes_its_requests_through_ours():
    def send(method, endpoint):
        raise LookupError(method, endpoint)

    with pytest.raises(LookupError, match="'POST', '/api/jobs/a/stop'"):
        ray_private.jobs_client(send).stop_job("a")


def test_tunes_pbt_ranks_and_perturbs():
    from ray.tune.schedulers import PopulationBasedTraining

    options = {"quantile_fraction": 0.5, "resample_probability": 0, "perturbation_factors": (2, 2)}
    pbt = PopulationBasedTraining(metric="score", mode="max", hyperparam_mutations={"lr": lambda: 9.0}, **options)
    assert ray_private.weak_and_strong(pbt, {1: 0.3, 2: 0.1, 3: 0.4, 4: 0.2}) == ([2, 4], [1, 3])
    assert ray_private.perturbed(pbt, {"lr": 0.25, "fixed": 1}) == {"lr": 0.5, "fixed": 1}


def test_the_supported_versions_are_those_that_pip_installs():
    wanted = next(one for one in map(Requirement, metadata.requires("raytrain")) if one.name == "ray").specifier
    assert tuple(wanted.filter(f"2.{minor}" for minor in range(100))) == ray_private.SUPPORTED_VERSIONS


def test_a_cluster_with_another_ray_is_named_with_both_versions(monkeypatch):
    from ray._private.utils import check_version_info

    theirs = {"ray_version": "2.40.1", "python_version": "3.11.2"}
    monkeypatch.setattr(connection, "_check_reachable", lambda _: None)
    monkeypatch.setattr(connection, "_connect", lambda address: check_version_info(theirs, address))
    both = r"has Ray 2\.40\.1 on Python 3\.11\.2, and this process Ray 2\.\d+.*pip install ray==2\.40\.1"
    with pytest.raises(raytrain.RaytrainError, match=both), connection.attached_to("127.0.0.1:1"):
        pytest.fail("it attached")
