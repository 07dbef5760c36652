"""One rank's part of a model: what the engine trains, whatever the layout."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.executor import Executor, Score
from raytrain.parallel.fsdp import Fsdp
from raytrain.parallel.fused_head import FusedHead
from raytrain.parallel.gradients import GradientSum
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.routing import Routing
from raytrain.parallel.tensor.layers import SplitLogits
from raytrain.parallel.weights import HeldWeight
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch, Probe
from raytrain.tensors.chunk import Chunk
from raytrain.tensors.content_hash import of_whole
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import ModuleTensors


@dataclass
class ParallelModel:
    spec: ModelSpec
    mesh: Mesh
    weights: dict[str, HeldWeight]
    """Named as in the unwrapped model. A tied weight has its first name."""
    stored_buffers: list[str]
    tensors: ModuleTensors
    executor: Executor
    fsdp: Fsdp
    gradient_sums: list[GradientSum]
    """What the backward pass has left to do, in order."""
    split_logits: SplitLogits | None
    """Set if each tensor-parallel rank has a part of the logits."""
    fused_head: FusedHead | None
    draws: Draws
    routing: Routing | None
    split_layers: dict[str, SplitLogits]
    """How the features of each layer that could end the model are shared out."""

    @property
    def module(self) -> nn.Module:
        """The unwrapped model. What other stages hold is on the meta device."""
        return self.spec.module

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """After `drop_gradients`, leave some that are summed over the microbatches and averaged over the copies."""
        self.executor.forward_backward([self.spec.adapt(batch) for batch in microbatches], score)
        self.fsdp.free_gathered()
        self.fsdp.drop_unused_gradients(self.weights)
        for gradient_sum in self.gradient_sums:
            gradient_sum.run(all_have_gradients=self.spec.uses_all_weights)

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """All ranks must bring the same number of microbatches, since sharded weights are gathered for each."""
        is_exact = all(isinstance(batch, Probe) and batch.in_fp32 for batch in microbatches)
        with self.fsdp.in_fp32() if is_exact else nullcontext():
            try:
                self.executor.forward([self.spec.adapt(batch) for batch in microbatches], score)
            except Exception:  # a trial may fail, and the run go on
                self.fsdp.recover()
                raise
            self.fsdp.free_gathered()

    def drop_gradients(self) -> None:
        for weight in self.weights.values():
            weight.parameter.grad = None

    def gradients(self) -> dict[str, Chunk]:
        found = {name: weight.gradient() for name, weight in self.weights.items()}
        return {name: self.weights[name].chunk.holding(grad) for name, grad in found.items() if grad is not None}

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient. A chunk that several ranks hold counts once."""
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
        for name in self.stored_buffers if self.mesh.copies.all.size > 1 else ():
            dist.broadcast(self.tensors[name], group=self.mesh.copies.all.group, group_src=0)

    def state(self) -> dict[str, Chunk]:
        """All but the weights that the pretrained model's files hold."""
        weights = {name: self.chunk_of(name) for name in self.weights if name not in self.spec.frozen_base}
        return weights | {name: Chunk.all_of(self.tensors[name]) for name in self.stored_buffers}

    @cached_property
    def base_hashes(self) -> dict[str, str]:
        """Of each weight that the pretrained model has given, where a checkpoint may rely on it. All ranks must ask."""
        own = {(name, weight.chunk.offset): weight.base_hash for name, weight in self.weights.items()}
        chunks = {key: one for rank in self.mesh.world.gather(own) for key, one in rank.items() if one is not None}
        by_name = defaultdict(list)
        for (name, _), one in chunks.items():
            by_name[name].append(one)
        return {name: of_whole(hashes) for name, hashes in by_name.items()}

    def chunk_of(self, name: str) -> Chunk:
        """Looked up anew, since a user's code may replace a tensor, as with `weight.data = ...`."""
        chunk, now = self.weights[name].chunk, self.tensors[name]
        return chunk.holding(now.detach()) if type(now) is nn.Parameter and not self.weights[name].is_sharded else chunk
