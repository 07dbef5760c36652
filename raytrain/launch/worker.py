"""What each Ray Train worker runs."""

import logging
import os
import re
import time
from contextlib import suppress
from typing import Any

import ray
import ray.train.torch
import torch.distributed as dist

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.errors import RaytrainError, user_traceback
from raytrain.core.events import Caution, Event
from raytrain.core.usercode import working_in
from raytrain.engine.rank_log import rank_log
from raytrain.launch.work import Work
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


class RankFailure(Exception):
    """A worker's exception as text: the driver may not be able to unpickle the user's classes."""

    def __init__(self, when: float, message: str, exit_status: int) -> None:
        super().__init__(when, message, exit_status)
        self.when, self.message, self.exit_status = when, message, exit_status


def run_rank(work: Work, plan: Plan, run: RunFolder, mailbox: Any) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(plan.degrees.workers), LOCAL_RANK=str(context.get_local_rank()))
    devices.occupy(ray.train.torch.get_device(), plan.workers.threads)
    last_post = None

    def send(event: Event) -> None:
        nonlocal last_post
        last_post = mailbox.post.remote(event)

    with rank_log(plan, run, rank, capture_output=True):
        try:
            with working_in(plan.experiment.working_dir):
                if (caution := _scattered_tensor_groups(plan)) and rank == 0:
                    send(caution)
                work(plan, run, send)
        except (Exception, SystemExit) as error:
            failure = _as_failure(error, rank, plan)
            log.error("%s", failure.message)
            raise failure from None
        finally:
            if last_post is not None:
                with suppress(ray.exceptions.RayError):  # the driver is gone
                    ray.get(last_post)


def _scattered_tensor_groups(plan: Plan) -> Caution | None:
    """Ray numbers the workers node by node, but on a busy cluster a node may get only a part of a group."""
    size = plan.degrees.tensor
    if size == 1:
        return None
    nodes = [""] * plan.degrees.workers
    dist.all_gather_object(nodes, ray.get_runtime_context().get_node_id())
    if all(node == nodes[rank - rank % size] for rank, node in enumerate(nodes)):
        return None
    return Caution("Ray has placed a tensor-parallel group on several nodes. The result is the same, but slower.")


def _as_failure(error: BaseException, rank: int, plan: Plan) -> RankFailure:
    explained = next((cause for cause in (error, error.__cause__) if isinstance(cause, RaytrainError)), None)
    message = f"Rank {rank}: {explained}" if explained else f"Rank {rank} failed:\n{user_traceback(error)}"
    if not explained and re.search(r"Timed out waiting|collective operation timeout", str(error)):
        message = (
            f"Rank {rank} waited {plan.experiment.parallel.timeout_s:g} s for the others and gave up. Their logs show "
            "how far each got. If the wait is expected, raise parallel.timeout."
        )
    return RankFailure(time.time(), plan.experiment.redact(message), explained.exit_status if explained else 1)
