"""Where a rank stands among the others."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from raytrain.config.layout import Degrees

T = TypeVar("T")


@dataclass(frozen=True)
class Axis:
    """This rank's group along one axis of the mesh."""

    group: dist.ProcessGroup
    size: int
    rank: int

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Axis":
        return cls(group, group.size(), group.rank())

    def sum(self, tensor: Tensor) -> Tensor:
        """Add the tensor up over the group, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value. This waits for the device."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values


class Mesh:
    """Ranks form a grid of pipeline x data. Neighbours share a stage, since they exchange the most."""

    def __init__(self, degrees: Degrees, device: torch.device) -> None:
        self.device = device
        self.grid: DeviceMesh = init_device_mesh(
            device.type, (degrees.pipeline, degrees.data), mesh_dim_names=("pipeline", "data")
        )
        assert dist.group.WORLD
        self.world = Axis.of(dist.group.WORLD)
        self.pipeline = Axis.of(self.grid.get_group("pipeline"))
        self.data = Axis.of(self.grid.get_group("data"))

    def across_stages(self, stages: tuple[int, ...]) -> Axis | None:
        """The ranks at these places of this rank's pipeline, if it is among them. All ranks must ask alike."""
        teams = self.grid.mesh[list(stages)].flatten(1).T.tolist()
        group, _ = dist.new_subgroups_by_enumeration(teams)
        return Axis.of(group) if self.pipeline.rank in stages else None


def coordinates(degrees: Degrees, rank: int) -> str:
    stage, replica = divmod(rank, degrees.data)
    return f"rank {rank} data {replica} pipeline {stage}"
