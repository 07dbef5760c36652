"""Asking a cluster's autoscaler for the nodes that an experiment lacks, and waiting for them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain.config.problems import ExperimentError
from raytrain.config.schema.base import seconds
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import Mishap
from raytrain.core.text import counted
from raytrain.launch.cluster import Cluster
from raytrain.launch.view import View
from raytrain.planner.resources import choose_workers, wanted_workers

_ANSWERS_WITHIN_S, _LOOK_EVERY_S, _SAY_EVERY_S = 20, 1, 60
"""An autoscaler looks at requests every 5 s. Ray has no way to ask whether there is one."""


@contextmanager
def with_enough_nodes(experiment: Experiment, cluster: Cluster, view: View, runs: int = 1) -> Iterator[None]:
    """The request stands while the block runs, so that lost nodes are replaced. If none come, the planner refuses."""
    if cluster.resources.private:
        yield
        return
    count, each = wanted_workers(experiment, cluster.resources)
    with cluster.asking_for([each] * count * runs):
        _wait(experiment, cluster, view, count)
        yield


def _wait(experiment: Experiment, cluster: Cluster, view: View, count: int) -> None:
    began, patience_s = time.monotonic(), seconds(experiment.scaling.wait_for_room)
    stirred, say_at = began, 0.0
    while _lacks_room(experiment, cluster):
        nodes, now = len(cluster.resources.nodes), time.monotonic()
        coming = cluster.nodes_coming()
        if coming and now - began > patience_s:
            raise Mishap(
                f"After {patience_s:g} s the cluster still lacks room for {counted(count, 'worker')}, with "
                f"{counted(coming, 'node')} starting. See `ray status`, or raise scaling.wait_for_room."
            )
        if not coming and now - stirred > min(_ANSWERS_WITHIN_S, patience_s):
            return
        if now >= say_at or (coming and stirred == began):
            waiting = f"The autoscaler is starting {counted(coming, 'node')}. Waiting up to {patience_s:g} s."
            view.note(waiting if coming else f"There is no room for {counted(count, 'worker')}. Asking for more nodes.")
            say_at = now + _SAY_EVERY_S
        time.sleep(_LOOK_EVERY_S)
        cluster.look_again()
        stirred = now if coming or len(cluster.resources.nodes) > nodes else stirred


def _lacks_room(experiment: Experiment, cluster: Cluster) -> bool:
    try:
        choose_workers(experiment, cluster.resources)
    except ExperimentError:
        return True
    return False
