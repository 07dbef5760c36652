"""A `ray.cluster_utils.Cluster` that takes orders on its standard input. The caller sets the quiet environment."""

import sys
import time

import ray
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2

SMALL = {"object_store_memory": 100 << 20}
QUICK_TO_MISS_A_NODE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}

if __name__ == "__main__":
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_TO_MISS_A_NODE}
    cluster, nodes = Cluster(initialize_head=True, head_node_args=head | SMALL), {}
    for line in sys.stdin:
        match line.split():
            case ["add", name, cpus]:
                nodes[name] = cluster.add_node(num_cpus=int(cpus), **SMALL)
            case ["kill", name]:
                cluster.remove_node(nodes.pop(name), allow_graceful=False)
            case ["drain", name]:
                deadline_ms = int(time.time() + 600) * 1000
                preemption = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
                ray._raylet.GcsClient(address=cluster.address).drain_node(
                    nodes[name].node_id, preemption, "", deadline_ms
                )
        print("done", cluster.address, flush=True)
    cluster.shutdown()
