"""Running a rank's share of a global batch forward and backward: the interface, and the case without a pipeline."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.core.batch import Batch
from raytrain.parallel.mesh import Mesh

Score = Callable[[int, Any], Tensor]
"""Gives the loss of a microbatch, from its number and the model's output. It may be asked more than once."""

Autocast = Callable[[], AbstractContextManager[object]]


class Executor(Protocol):
    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Leave gradients that are summed over the microbatches and averaged over the data-parallel ranks."""

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Only score. Data-parallel ranks may have different numbers of microbatches, of any sizes."""


class PlainExecutor:
    def __init__(self, module: nn.Module, mesh: Mesh, autocast: Autocast) -> None:
        self._module = module
        self._autocast = autocast
        self._replicated = _replicate(module, mesh) if mesh.data.size > 1 else None

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        for number, microbatch in enumerate(microbatches):
            accumulating = number < len(microbatches) - 1
            with self._replicated.no_sync() if self._replicated and accumulating else nullcontext():
                score(number, self._run(self._replicated or self._module, microbatch)).backward()

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        for number, microbatch in enumerate(microbatches):
            score(number, self._run(self._module, microbatch))

    def _run(self, module: nn.Module, microbatch: Batch) -> Any:
        with self._autocast():
            return module(*microbatch.args, **microbatch.kwargs)


def _replicate(module: nn.Module, mesh: Mesh) -> DistributedDataParallel:
    return DistributedDataParallel(
        module,
        process_group=mesh.data.group,
        gradient_as_bucket_view=True,
        forward_sync_buffers=False,  # they are shared when they are read: for evaluation and checkpoints
        # Besides allowing for branches in a model, this stops DDP from regrouping its buckets after its first step.
        # That would change the order of its sums, so a resumed run would differ from an unbroken one in the last bit.
        find_unused_parameters=True,
    )
