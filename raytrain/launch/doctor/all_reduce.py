"""A real all-reduce, among workers that are placed and connected as a run's would be."""

import time

import torch
import torch.distributed as dist

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.errors import RaytrainError
from raytrain.core.events import Link, Metrics
from raytrain.runs.folder import RunFolder

_ROUNDS = 5


def all_reduce(plan: Plan, _run: RunFolder, link: Link) -> None:
    """Reports what each worker sends in a second, which NCCL's own tests call the bus bandwidth."""
    device, workers = devices.current_device(plan.workers.gpu), plan.degrees.workers
    numbers = torch.ones(1 << (26 if plan.workers.gpu else 22), device=device)
    dist.all_reduce(numbers)
    if not bool((numbers == workers).all()):
        raise RaytrainError("the sum came out wrong. Check the network adapters and their drivers.")
    began = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(numbers)
    devices.wait_for(device)
    sent = _ROUNDS * 2 * numbers.nbytes * (workers - 1) / workers
    if dist.get_rank() == 0:
        link.send(Metrics(0, {"bytes_per_s": sent / (time.perf_counter() - began)}))
