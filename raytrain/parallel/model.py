"""One rank's part of a model: what the engine trains, whatever the layout."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raytrain.core import devices
from raytrain.core.batch import Batch
from raytrain.core.blueprint import Blueprint
from raytrain.core.module_tensors import ModuleTensors
from raytrain.core.piece import Piece
from raytrain.parallel.executor import Executor, Score
from raytrain.parallel.fused_head import FusedHead
from raytrain.parallel.gradients import GradientSum
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.sharding import Sharding
from raytrain.parallel.tensor.layers import SplitLogits
from raytrain.parallel.weights import HeldWeight


@dataclass
class ParallelModel:
    blueprint: Blueprint
    mesh: Mesh
    weights: dict[str, HeldWeight]
    """Named as in the unwrapped model. A tied weight has its first name."""
    stored_buffers: list[str]
    tensors: ModuleTensors
    executor: Executor
    sharding: Sharding
    gradient_sums: list[GradientSum]
    """What the backward pass has left to do, in order."""
    split_logits: SplitLogits | None
    """Set if each tensor-parallel rank has a part of the logits."""
    fused_head: FusedHead | None

    @property
    def module(self) -> nn.Module:
        """The unwrapped model. What other stages hold is on the meta device."""
        return self.blueprint.module

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Leave gradients that are summed over the microbatches and averaged over the data-parallel ranks."""
        for weight in self.weights.values():
            weight.parameter.grad = None
        self.executor.forward_backward([self.blueprint.adapt(batch) for batch in microbatches], score)
        self.sharding.free_gathered()
        self.sharding.drop_unused_gradients(self.weights)
        for gradient_sum in self.gradient_sums:
            gradient_sum.run(all_have_gradients=self.blueprint.is_built_in)

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """All ranks must bring the same number of microbatches, since sharded weights are gathered for each."""
        self.executor.forward([self.blueprint.adapt(batch) for batch in microbatches], score)
        self.sharding.free_gathered()

    def gradients(self) -> dict[str, Piece]:
        found = {name: weight.gradient() for name, weight in self.weights.items()}
        return {name: self.weights[name].piece.holding(grad) for name, grad in found.items() if grad is not None}

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient. A piece that several ranks hold counts once."""
        by_copies = defaultdict(list)
        for weight in self.weights.values():
            if (gradient := weight.gradient()) is not None:
                by_copies[weight.copies].append(gradient)
        squared = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        for copies, gradients in by_copies.items():
            squared += devices.squared_norm(gradients) / copies
        return self.mesh.world.sum(squared).sqrt().float()

    def scale_gradients(self, factor: Tensor) -> None:
        devices.scale_all([g for weight in self.weights.values() if (g := weight.gradient()) is not None], factor)

    def share_buffers(self) -> None:
        """Give all data-parallel ranks the first one's running statistics."""
        for name in self.stored_buffers if self.mesh.data.size > 1 else ():
            dist.broadcast(self.tensors[name], group=self.mesh.data.group, group_src=0)

    def state(self) -> dict[str, Piece]:
        buffers = {name: Piece.all_of(self.tensors[name]) for name in self.stored_buffers}
        return {name: weight.piece for name, weight in self.weights.items()} | buffers
