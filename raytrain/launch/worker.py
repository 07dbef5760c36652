"""What each Ray Train worker runs."""

import logging
import os
from dataclasses import replace
from typing import Any

import ray
import ray.train.torch
import torch.distributed as dist

from raytrain.config.plan import Plan
from raytrain.config.shipping import as_on_this_node
from raytrain.core import devices, garbage
from raytrain.core.errors import InputError
from raytrain.core.events import Caution, Link, Placed
from raytrain.core.storage import Location
from raytrain.core.usercode import working_in
from raytrain.engine.rank_log import rank_log
from raytrain.launch.failures import RankFailure
from raytrain.launch.lifeline import lifeline
from raytrain.launch.work import Work
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


def run_rank(work: Work, plan: Plan, run: RunFolder, mailbox: Any, marker: Location) -> None:
    """`marker` is a file that the driver has just written."""
    plan = replace(plan, experiment=as_on_this_node(plan.experiment))
    context = ray.train.get_context()
    rank = context.get_world_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(plan.degrees.workers), LOCAL_RANK=str(context.get_local_rank()))
    devices.occupy(ray.train.torch.get_device(), plan.workers.threads)
    garbage.collect_as_usual(keep_existing=True)
    try:
        _check_shared(marker, run)
        with (
            rank_log(plan, run, rank, capture_output=True) as log_descriptor,
            lifeline(mailbox, rank, plan.experiment.parallel.timeout_s, log_descriptor) as link,
        ):
            _work_and_log_failure(work, plan, run, link, rank)
    except (OSError, InputError) as error:
        raise RankFailure.of(error, rank, plan) from None


def unshared_storage(run: RunFolder) -> InputError:
    return InputError(
        f"storage: not all workers see the driver's {run.storage}. "
        "Use a folder that every node mounts at that path, or an object store's URI."
    )


def _work_and_log_failure(work: Work, plan: Plan, run: RunFolder, link: Link, rank: int) -> None:
    try:
        with working_in(plan.experiment.working_dir):
            _report_nodes(plan, link, rank)
            work(plan, run, link)
    except (Exception, SystemExit) as error:
        failure = RankFailure.of(error, rank, plan)
        log.error("%s", failure.message)
        raise failure from None


def _check_shared(marker: Location, run: RunFolder) -> None:
    try:
        marker.parent.check_writable()
    except OSError as error:
        raise InputError(f"storage: this worker cannot write to {run.storage}: {error} {run.storage.mend}") from None
    if not marker.appears():
        raise unshared_storage(run)


def _report_nodes(plan: Plan, link: Link, rank: int) -> None:
    nodes = [""] * plan.degrees.workers
    dist.all_gather_object(nodes, ray.get_runtime_context().get_node_id())
    if rank:
        return
    link.send(Placed(tuple(nodes)))
    # Ray numbers the workers node by node, but on a busy cluster a node may get only a part of a group.
    if any(node != nodes[place - place % plan.degrees.tensor] for place, node in enumerate(nodes)):
        link.send(
            Caution("Ray has placed a tensor-parallel group on several nodes. The result is the same, but slower.")
        )
