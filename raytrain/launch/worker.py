"""The entry point of each Ray Train worker."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
import ray.train.torch
import torch.distributed as dist

from raytrain.config.plan import Plan
from raytrain.config.shipping import as_on_this_node
from raytrain.core import garbage
from raytrain.core.errors import InputError
from raytrain.core.events import DriverLink, Placed, WarningEvent
from raytrain.core.signals import give_children_default_handlers
from raytrain.core.usercode import working_in
from raytrain.engine.rank_log import rank_log
from raytrain.launch.failures import RankFailure
from raytrain.launch.reporting import reporting_to_ray
from raytrain.launch.watchdog import watchdog
from raytrain.launch.work import Work
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.tensors import devices

log = logging.getLogger(__name__)


def run_rank(work: Work, plan: Plan, run: RunFolder, mailbox: Any, marker: Location) -> None:
    """`marker` is a file that the driver has just written."""
    plan = replace(plan, experiment=as_on_this_node(plan.experiment))
    rank = ray.train.get_context().get_world_rank()
    give_children_default_handlers()
    garbage.collect_as_usual(keep_existing=True)
    try:
        _check_shared(marker, run)
        with (
            rank_log(plan, run, rank, capture_output=True) as log_descriptor,
            watchdog(mailbox, rank, plan.experiment.parallel.timeout_s, log_descriptor) as link,
        ):
            _work_and_report_failure(work, plan, run, link, rank, mailbox)
    except (OSError, InputError) as error:
        raise RankFailure.of(error, rank, plan) from None


def _work_and_report_failure(work: Work, plan: Plan, run: RunFolder, link: DriverLink, rank: int, mailbox: Any) -> None:
    try:
        devices.occupy(ray.train.torch.get_device(), plan.workers.threads)
        with working_in(plan.experiment.working_dir), reporting_to_ray(link) as reporting:
            _report_nodes(plan, link, rank)
            work(plan, run, reporting)
    except (Exception, SystemExit) as error:
        failure = RankFailure.of(error, rank, plan)
        log.error("%s", failure.message)
        with suppress(ray.exceptions.RayError):  # the driver is gone
            ray.get(mailbox.fail.remote(rank, failure))
        raise failure from None


def _check_shared(marker: Location, run: RunFolder) -> None:
    try:
        marker.parent.check_writable()
    except OSError as error:
        raise InputError(f"storage: this worker cannot write to {run.storage}: {error} {run.storage.hint}") from None
    if not marker.appears():
        raise InputError(
            f"storage: not all workers see the driver's {run.storage}. "
            "Use a folder that every node mounts at that path, or an object store's URI."
        )


def _report_nodes(plan: Plan, link: DriverLink, rank: int) -> None:
    nodes = [""] * plan.degrees.workers
    dist.all_gather_object(nodes, ray.get_runtime_context().get_node_id())
    if rank:
        return
    link.send(Placed(tuple(nodes)))
    # Ray numbers the workers node by node, but on a busy cluster a node may get only a part of a group.
    if any(node != nodes[place - place % plan.degrees.tensor] for place, node in enumerate(nodes)):
        link.send(
            WarningEvent("Ray has placed a tensor-parallel group on several nodes. The result is the same, but slower.")
        )
