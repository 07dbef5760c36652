"""The executor, which runs a rank's microbatches: its interface, and DDP with gradient accumulation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.parallel.fakes import FakeTensor
from raytrain.parallel.fused_head import FusedHead
from raytrain.parallel.mesh import Mesh
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch, Probe
from raytrain.tensors.model_spec import ModelSpec

Score = Callable[[int, Any], Tensor]
"""Gives the loss of a microbatch, from its number and the model's output. It may be asked more than once."""

Setting = Callable[[Batch], AbstractContextManager[object]]
"""That in which the model runs a microbatch: its precision, its dropout masks, and the labels for a fused head."""


@contextmanager
def running(device: torch.device, precision: str, head: FusedHead | None, microbatch: Batch) -> Iterator[None]:
    if isinstance(microbatch, Probe):
        precision, head = "fp32" if microbatch.in_fp32 else precision, None
    with (
        devices.autocast(device, precision),
        head.scoring(microbatch.target, microbatch.reading) if head else nullcontext(),
    ):
        yield


class Executor(Protocol):
    averages_unsharded_weights: bool
    """Whether the backward pass averages their gradients over the copies. FSDP does so for the sharded ones."""

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Leave gradients that are summed over the microbatches."""

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Only score. The microbatches may differ in size."""


class PlainExecutor:
    def __init__(self, spec: ModelSpec, mesh: Mesh, setting: Setting) -> None:
        self._scored = _Scored(module := spec.module, setting)
        self.averages_unsharded_weights = mesh.copies.all.size > 1 and mesh.copies.shards.size == mesh.expert.size == 1
        is_dry = any(isinstance(weight, FakeTensor) for weight in module.parameters())  # DDP would read their values
        self._replicated = None
        if self.averages_unsharded_weights and not is_dry and any(one.requires_grad for one in module.parameters()):
            self._replicated = _replicate(self._scored, mesh, are_alike=spec.is_on_meta)

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        # Sharded gradients are exchanged after every microbatch: holding them back would mean holding them whole.
        for number, microbatch in enumerate(microbatches):
            accumulating = number < len(microbatches) - 1
            with self._replicated.no_sync() if self._replicated and accumulating else nullcontext():
                (self._replicated or self._scored)(microbatch, partial(score, number)).backward()

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        for number, microbatch in enumerate(microbatches):
            self._scored(microbatch, partial(score, number))


class _Scored(nn.Module):
    """The model followed by its loss. DDP copies what its module returns, which had better not be the logits."""

    def __init__(self, model: nn.Module, setting: Setting) -> None:
        super().__init__()
        self.model, self._setting = model, setting

    def forward(self, microbatch: Batch, score: Callable[[Any], Tensor]) -> Tensor:
        with self._setting(microbatch):
            output = self.model(*microbatch.args, **microbatch.kwargs)
        return score(output)


def _replicate(module: nn.Module, mesh: Mesh, *, are_alike: bool) -> DistributedDataParallel:
    """`are_alike` says that the ranks are known to have the same initial weights."""
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trained:  # DDP replaces a gradient that it finds with the view of its bucket
        weight.grad = weight.new_zeros(()).expand_as(weight)
    replicated = DistributedDataParallel(
        module,
        process_group=mesh.copies.all.group,
        init_sync=not are_alike,
        gradient_as_bucket_view=True,
        forward_sync_buffers=False,  # they are shared when they are read: for evaluation and checkpoints
        # Besides allowing for branches in a model, this stops DDP from regrouping its buckets after its first step.
        # That would change the order of its sums, so a resumed run would differ from an unbroken one in the last bit.
        find_unused_parameters=True,
    )
    for weight in trained:
        assert weight.grad is not None
        weight.register_post_accumulate_grad_hook(partial(_move_into_bucket, weight.grad))
        weight.grad = None
    return replicated


def _move_into_bucket(view: Tensor, weight: Tensor) -> None:
    """DDP does so only for the last microbatch, and the others would add up their gradients beside its buckets."""
    if weight.grad is not None and weight.grad is not view and not weight.grad.is_sparse:
        weight.grad = view.copy_(weight.grad)
