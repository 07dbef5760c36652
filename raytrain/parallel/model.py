"""One rank's part of a model."""

from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.blueprint import Blueprint, materialize
from raytrain.parallel.executor import Executor, PlainExecutor
from raytrain.parallel.gradients import sum_over
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.pipeline import PipelineExecutor


class ParallelModel:
    def __init__(self, blueprint: Blueprint, plan: Plan, mesh: Mesh) -> None:
        self.module = blueprint.module.train()
        """The unwrapped model. What other stages hold stays on the meta device."""
        self._mesh = mesh
        stages = [[self.module.get_submodule(name) for name in stage.modules] for stage in plan.stages]
        own = stages[mesh.pipeline.rank] if stages else [self.module]
        materialize(blueprint, own, mesh.device)
        self.parameters = {name: weight for name, weight in self.module.named_parameters() if not weight.is_meta}

        shared = [(mesh.across_stages(holders), weights) for holders, weights in _shared_weights(stages).items()]
        self._tied = [(axis, weights) for axis, weights in shared if axis]
        if plan.compile:
            for name in blueprint.blocks or [""]:
                self.module.get_submodule(name).compile()

        autocast = partial(devices.autocast, mesh.device, plan.precision)
        self.executor: Executor = (
            PipelineExecutor(own, plan.schedule, mesh, autocast, self._sync_gradients)
            if stages
            else PlainExecutor(self.module, mesh, autocast)
        )

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient, in which a tied weight counts once."""
        copies = {weight for axis, weights in self._tied if axis.rank > 0 for weight in weights}
        gradients = _gradients([weight for weight in self.parameters.values() if weight not in copies])
        norm = torch.nn.utils.get_total_norm(gradients).to(self._mesh.device)
        return self._mesh.pipeline.sum(norm.square()).sqrt()

    def scale_gradients(self, factor: Tensor) -> None:
        for gradient in _gradients(list(self.parameters.values())):
            gradient.mul_(factor)

    def share_buffers(self) -> None:
        """Give all replicas the first one's running statistics."""
        if self._mesh.data.size > 1:
            for name, tensor in self.state().items():
                if name not in self.parameters:
                    dist.broadcast(tensor, group=self._mesh.data.group, group_src=0)

    def state(self) -> dict[str, Tensor]:
        """This rank's weights and stored buffers, named as in the unwrapped model. A tied weight has its first name."""
        names: dict[Tensor, str] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if not tensor.is_meta:
                names.setdefault(tensor, name)
        return {name: tensor.detach() for tensor, name in names.items()}

    def _sync_gradients(self) -> None:
        # Classic DDP does not work under every schedule. Tied weights go last, so their copies get the very same sum.
        sum_over(self._mesh.data, _gradients(list(self.parameters.values())), scale=1 / self._mesh.data.size)
        for axis, weights in self._tied:
            sum_over(axis, _gradients(weights))


def _gradients(weights: list[nn.Parameter]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def _shared_weights(stages: list[list[nn.Module]]) -> dict[tuple[int, ...], list[nn.Parameter]]:
    """The weights that more than one stage holds, by those stages."""
    holders: dict[nn.Parameter, list[int]] = defaultdict(list)
    for index, modules in enumerate(stages):
        for weight in nn.ModuleList(modules).parameters():
            holders[weight].append(index)
    shared = defaultdict(list)
    for weight, indices in holders.items():
        if len(indices) > 1:
            shared[tuple(indices)].append(weight)
    return shared
