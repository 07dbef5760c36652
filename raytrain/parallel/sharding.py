"""Sharded data parallelism: FSDP2, block by block."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from raytrain.core.module_tensors import ModuleTensors
from raytrain.core.piece import Piece
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.weights import HeldWeight


class Sharding:
    """Does nothing where the mesh has no shards."""

    def __init__(self, mesh: Mesh, tensors: ModuleTensors, kept_whole: Iterable[str], uses_all_weights: bool) -> None:
        self._mesh, self._tensors = mesh, tensors
        self._device_mesh = mesh.sharding
        self._kept_whole = set(kept_whole)
        self._units: list[FSDPModule] = []
        self._used: set[str] | None = None if uses_all_weights else set()
        self._watched: set[Tensor] = set()

    def shard(self, unit: nn.Module, parts: Sequence[str], *, is_root: bool) -> None:
        """Shard what no inner unit has taken of `unit`, which consists of the modules named `parts`."""
        if self._device_mesh is None:
            return
        names = self._tensors.weights_within(parts)
        whole = {name for name in names if name in self._kept_whole or self._tensors[name].ndim == 0}
        ignored: Any = {self._tensors[name] for name in whole}
        own = [name for name in names if name not in whole and not isinstance(self._tensors[name], DTensor)]
        # The root's backward pass follows its forward at once. A pipeline runs many microbatches between two updates,
        # so it gathers once for all of them; zero-bubble schedules must.
        frees = self._mesh.pipeline.size == 1 and not is_root
        sharded = fully_shard(unit, mesh=self._device_mesh, reshard_after_forward=frees, ignored_params=ignored)
        self._units.append(sharded)
        if self._used is not None:
            # Otherwise ranks whose data took different branches would exchange different weights' gradients.
            sharded.set_reduce_scatter_unused_params(True)
            places = {alias: name for name in own for alias in self._tensors.aliases[name]}
            unit.register_forward_pre_hook(lambda *_: self._watch(places))

    def own_part(self, piece: Piece) -> Piece:
        """Where this rank's shard lies within what it would hold without sharding. FSDP cuts like `torch.chunk`."""
        rows, axis = piece.tensor.size(0), self._mesh.shards
        return piece.moved(0, min(rows, math.ceil(rows / axis.size) * axis.rank))

    def free_gathered(self) -> None:
        """Leave no whole weights behind, which the next update would make stale."""
        for unit in self._units:
            unit.reshard()

    def drop_unused_gradients(self, weights: Mapping[str, HeldWeight]) -> None:
        """A weight that no rank used has got zeros, which unlike no gradient would let it decay."""
        if self._used is None or not self._units:
            return
        sharded = {name: weight for name, weight in weights.items() if weight.is_sharded}
        users = self._mesh.data.sum(
            torch.tensor([int(name in self._used) for name in sharded], device=self._mesh.device)
        )
        for weight, count in zip(sharded.values(), users.tolist(), strict=True):
            if not count:
                weight.parameter.grad = None
        self._used.clear()

    def _watch(self, places: Mapping[str, str]) -> None:
        """Only while a unit runs do its modules hold the gathered weights, to which autograd gives the gradients."""
        for alias, name in places.items():
            gathered = self._tensors[alias]
            if gathered.requires_grad and gathered not in self._watched and self._used is not None:
                self._watched.add(gathered)
                gathered.register_post_accumulate_grad_hook(partial(_note, self._used, name))


def _note(used: set[str], name: str, _weight: Tensor) -> None:
    used.add(name)
