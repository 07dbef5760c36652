"""What a cluster has, and what the workers take of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.config.layout import degrees
from raytrain.config.loader import refusal
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.core import devices
from raytrain.core.text import counted, listed


@dataclass(frozen=True)
class Resources:
    nodes: list[dict[str, float]]
    """Each node's Ray resources."""
    private: bool
    """Whether the run has them to itself, so that its workers may share out all cores, or crowd onto few."""
    hardware: Callable[[bool], devices.Hardware]
    """Describes a worker's GPU, or else its CPU."""

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)


def this_machine() -> Resources:
    node: dict[str, float] = {"CPU": devices.count_cores(), "GPU": devices.count_gpus()}
    return Resources([node], private=True, hardware=devices.describe_hardware)


def choose_workers(experiment: Experiment, resources: Resources) -> tuple[int, bool, dict[str, float]]:
    """The number of workers, whether they use GPUs, and what each reserves. Refuses what could never be placed."""
    scaling, gpus = experiment.scaling, int(resources.total("GPU"))
    gpu = (gpus > 0 or "GPU" in scaling.resources_per_worker) if scaling.use_gpu == "auto" else scaling.use_gpu
    count = scaling.num_workers
    if count == "auto":
        count = degrees(experiment.parallel, gpus if gpu else "auto").workers

    # Ray counts in steps of 1/10,000, and takes no fraction of more than one CPU.
    share = resources.total("CPU") / count if resources.private else 1
    reserved = {"CPU": float(math.floor(share)) if share >= 1 else math.floor(share * 1e4) / 1e4}
    reserved |= ({"GPU": 1.0} if gpu else {}) | scaling.resources_per_worker
    _check_fit(experiment, resources, count, {name: amount for name, amount in reserved.items() if amount})
    return count, gpu, reserved


def _check_fit(experiment: Experiment, resources: Resources, count: int, reserved: dict[str, float]) -> None:
    if fractional := [name for name, amount in reserved.items() if amount > 1 and amount % 1]:
        key = f"scaling.resources_per_worker.{fractional[0]}"
        raise refusal(experiment, Conflict((key,), "an amount above 1 must be a whole number. Round it."))

    def places(node: dict[str, float]) -> int:
        return min((int(node.get(name, 0) / amount + 1e-9) for name, amount in reserved.items()), default=count)

    room, group = sum(map(places, resources.nodes)), degrees(experiment.parallel, count).tensor
    if sum(places(node) // group * group for node in resources.nodes) >= count:
        return
    if room >= count:
        message = (
            f"a group of {group} must lie within one node, and the nodes have room for "
            f"{listed(sorted({places(node) for node in resources.nodes}))} workers each. Use a divisor of that."
        )
        raise refusal(experiment, Conflict(("parallel.tensor",), message))
    short = [name for name, amount in reserved.items() if resources.total(name) < amount * count] or list(reserved)
    asked = " and ".join(f"{reserved[name]:g} {name}" for name in short)
    present = " and ".join(f"{resources.total(name):g} {name}" for name in short)
    keys = [f"scaling.resources_per_worker.{name}" for name in short if name in experiment.scaling.resources_per_worker]
    if "GPU" in short and not room:
        keys, mend = [*keys, "scaling.use_gpu"], "Set scaling.use_gpu to false, or set RAY_ADDRESS to a GPU cluster."
    else:
        mend = f"There is room for {counted(room, 'such worker')}: ask for less, or use a larger cluster."
    where = "this machine" if resources.private else "the cluster"
    message = f"asked for {counted(count, 'worker')} with {asked} each, and {where} has {present}. {mend}"
    raise refusal(experiment, Conflict((*keys, "scaling.num_workers"), message))
