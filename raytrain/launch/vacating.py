"""Giving notice that this node is about to go, as a pod's preStop hook does."""

import time

from raytrain.core.errors import InputError
from raytrain.core.quiet import environment, quiet_environment
from raytrain.launch import connection

_HEARD_WITHIN_S = 5


def vacate(grace_s: float, node: str | None) -> None:
    """A run with workers here finishes its step and saves. The head gives no notice, and waits for the others."""
    with environment(quiet_environment()), connection.attached_to(connection.running_cluster_address() or "auto"):
        import ray
        from ray._private.state import available_resources_per_node, state
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline, context = time.time() + grace_s, ray.get_runtime_context()
        nodes = {one["NodeID"]: one["Resources"] for one in ray.nodes()}
        if (node := node or context.get_node_id()) not in nodes:
            raise InputError(f"The cluster has no node {node}. `ray list nodes` gives their ids.")
        if "node:__internal_head__" not in nodes[node]:
            # Ray has no public way to drain a node. tests/launch/test_nodes.py depends on this one.
            gcs = ray._raylet.GcsClient(address=context.gcs_address)
            gcs.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "raytrain vacate", int(1000 * deadline))

        def is_busy(node: str) -> bool:
            return any("_group_" in name for name in available_resources_per_node().get(node, {}))

        time.sleep(_HEARD_WITHIN_S)
        while time.time() < deadline and any(map(is_busy, state.get_draining_nodes())):
            time.sleep(1)
