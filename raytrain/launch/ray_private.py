"""Every use of Ray's internals, each with the reason why no public name will do.

tests/launch/test_ray_private.py fails when one of them changes. The imports stand within the functions, since Ray reads
its environment as it is imported.
"""

import json
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from raytrain.core.secrets import is_credential_name

SUPPORTED_VERSIONS = ("2.59", "2.60", "2.61")
_ANSWERS_WITHIN_S = 20
RESULT_FILE = "checkpoint_manager_snapshot.json"
"""Ray Train writes it only into its own folder. That cannot be the run's, whose checkpoints it would then delete."""


def free_resources() -> dict[str, dict[str, float]]:
    """By node id. `ray.available_resources` gives only their sum."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def holds_placement_group(free_on_node: dict[str, float]) -> bool:
    """A bundle shows as a resource of its node. The public table of groups keeps all that the cluster ever had."""
    return any("_group_" in name for name in free_on_node)


def is_head(node_resources: dict[str, float]) -> bool:
    """The state API would tell, but it needs the dashboard."""
    return "node:__internal_head__" in node_resources


def draining_nodes() -> set[str]:
    """Ray Train tells only its workers, in a call that all of them must make at once."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def drain_node(node: str, deadline: float) -> None:
    """`ray drain-node` is hidden, and would be one more process for a hook to wait for."""
    import ray
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
    gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "raytrain drain", int(1000 * deadline))


def pending_nodes() -> int:
    """How many the autoscaler is starting. Only `ray status` shows that, as text."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return len(status.pending_nodes) + sum(launch.count for launch in status.pending_launches)
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report") or {}
    return len(report.get("pending_nodes", ())) + sum(report.get("pending_launches", {}).values())


def request_resources(requester: str, bundles: list[dict[str, float]], expires_after_s: float) -> None:
    """Through the coordinator that adds up the requests of all Ray Train and Ray Data jobs.

    The public function sets the one request of the whole cluster, which that coordinator rewrites every 20 s.
    """
    import ray
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as module

    coordinator = module.get_or_create_autoscaling_coordinator()
    if bundles:
        priority = module.ResourceRequestPriority.HIGH  # as Ray Train's: Ray Data's jobs then leave the room free
        call = coordinator.request_resources.remote(requester, bundles, expires_after_s, priority=priority)
    else:
        call = coordinator.cancel_request.remote(requester)
    with suppress(ray.exceptions.GetTimeoutError):  # the call stays in its queue
        ray.get(call, timeout=_ANSWERS_WITHIN_S)


def autoscaler_refuses_requests() -> bool:
    """Whether autoscaler v2 has found the present requests beyond the cluster's limits. Only its log says so."""
    import ray
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    gcs = ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address)
    status = GetClusterStatusReply.FromString(gcs.get_cluster_status(timeout_s=_ANSWERS_WITHIN_S))
    refused = status.autoscaling_state.infeasible_cluster_resource_constraints
    return any(request in refused for request in status.cluster_resource_state.cluster_resource_constraints)


def start_lean_head(**parameters: Any) -> str:
    """Start a cluster of one node, and give its address. It lasts as long as the calling thread.

    `ray.init` also starts an autoscaler's monitor, a log monitor and, even without a dashboard, its server, and waits
    for that. A private cluster uses none of them.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class LeanNode(Node):
        def start_api_server(self, **_options: Any) -> None:
            pass

    settings = RayParams(no_monitor=True, include_log_monitor=False, include_dashboard=False, **parameters)
    return LeanNode(settings, head=True, shutdown_at_exit=False).gcs_address


def lean_trainer(*, has_dashboard: bool) -> Any:
    """`TorchTrainer` without the helper actors that a run does not use. Each takes seconds to start, and has no switch.

    They serve Ray Data's datasets, ask the autoscaler for workers that the driver has asked for already, and poll the
    dashboard in order to free the workers of a controller that has died.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    unused = (DatasetsCallback,) if has_dashboard else (DatasetsCallback, PlacementGroupCleanerCallback)

    class WithoutRequests(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class LeanTrainer(TorchTrainer):
        def _initialize_and_run_controller(self, **parts: Any) -> Any:
            parts["callbacks"] = [callback for callback in parts["callbacks"] if not isinstance(callback, unused)]
            parts["scaling_policy"] = WithoutRequests(parts["scaling_policy"].scaling_config)
            return super()._initialize_and_run_controller(**parts)

    return LeanTrainer


def with_last_checkpoint(result_file: bytes, among: Container[str]) -> bytes | None:
    """The file without the earlier ones, since Ray refuses one that names a checkpoint which has since been removed."""
    state = json.loads(result_file)
    if not (last := state["latest_checkpoint_result"]) or last["checkpoint_dir_name"] not in among:
        return None
    lists = {name: state[name][-1:] for name in ("checkpoint_results", "checkpoint_report_indices")}
    return json.dumps(state | lists).encode()


def reread_authentication() -> None:
    """Ray reads its token once for each process, and each private cluster has a new one."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def ignore_error_broadcasts() -> None:
    """Ray prints pages of a lost node's log, with no setting against it. The driver says what matters in a line."""
    from ray._private.worker import global_worker

    global_worker.threads_stopped.set()
    global_worker.gcs_error_subscriber.close()


def reporting_callback(mailbox: Any) -> Any:
    """A Ray Train callback that leaves a fit's controller and its workers' placement group with the mailbox.

    Ray Train has no way to end a `fit` from outside, and without a dashboard it never frees the group of one that died.
    """
    import ray
    from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback

    class Reporting(ControllerCallback, WorkerGroupCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            mailbox.keep.remote("controller", ray.cloudpickle.dumps(ray.get_runtime_context().current_actor))

        def after_worker_group_start(self, worker_group: Any) -> None:
            group = worker_group.get_worker_group_state().placement_group_handle.placement_group
            mailbox.keep.remote("group", ray.cloudpickle.dumps(group))

    return Reporting()


@contextmanager
def tune_without_credentials() -> Iterator[None]:
    """Tune puts the AWS keys in each trial's runtime environment, and so on a command line that others can read."""
    from ray.tune.execution.class_cache import ENV_VARS_TO_PROPAGATE

    credentials = set(filter(is_credential_name, ENV_VARS_TO_PROPAGATE))
    ENV_VARS_TO_PROPAGATE.difference_update(credentials)
    try:
        yield
    finally:
        ENV_VARS_TO_PROPAGATE.update(credentials)


def set_trial_status(controller: Any, trial: Any, status: str) -> None:
    """Tune offers this to its schedulers, but under a private name. `pause_trial` needs a trial that has an actor."""
    controller._set_trial_status(trial, status)


def weak_and_strong(pbt: Any, scores: dict[int, float]) -> tuple[list[int], list[int]]:
    """As Tune's PBT ranks them. Its public way, `on_trial_result`, would go on to move Tune's own checkpoints."""

    @dataclass(frozen=True)
    class Member:
        number: int
        last_score: float

        def is_finished(self) -> bool:
            return False

    pbt._trial_state = {member: member for member in map(Member, scores, scores.values())}
    weak, strong = ([member.number for member in members] for members in pbt._quantiles())
    return weak, strong


def perturbed(pbt: Any, config: dict[str, Any]) -> dict[str, Any]:
    """For the same reason."""
    return pbt._get_new_config(None, SimpleNamespace(config=config))[0]


def jobs_client(send: Callable[..., Any]) -> Any:
    """Ray's Jobs client, with each request made by `send(method, endpoint, data=, json_data=)`.

    Its own have no timeouts. It lets `RAY_ADDRESS` overrule the address, and needs `RAY_AUTH_MODE` for a token.
    """
    from ray.job_submission import JobSubmissionClient

    client: Any = object.__new__(JobSubmissionClient)
    client._do_request, client._default_metadata = send, {}
    return client
