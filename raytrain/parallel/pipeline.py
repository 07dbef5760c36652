"""Running a model whose stages are on different ranks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from raytrain.core.batch import Batch
from raytrain.core.errors import InputError
from raytrain.parallel.executor import Autocast, Score
from raytrain.parallel.mesh import Mesh

_SCHEDULES: dict[str, type[PipelineScheduleSingle]] = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}
# A schedule keeps receive buffers for all its microbatches, so only those of a few shapes are kept.
_SHAPES_KEPT = 4


class _Stage(nn.Module):
    """Some links of a model's chain. The first stage reads the batch, and the last ends in the loss.

    A schedule can only hand out slices of tensors, so it hands out each microbatch's number, to be looked up here.
    """

    microbatches: Sequence[Batch]
    score: Score

    def __init__(self, links: Sequence[nn.Module], is_first: bool, is_last: bool, autocast: Autocast) -> None:
        super().__init__()
        self.links = nn.Sequential(*links)
        self.is_first, self.is_last, self.autocast = is_first, is_last, autocast

    def forward(self, *received: Tensor, number: Tensor) -> Tensor:
        microbatch = self.microbatches[int(number)]
        inputs = (*microbatch.args, *microbatch.kwargs.values()) if self.is_first else received
        if len(inputs) != 1:
            raise InputError("A built-in model takes token ids alone. Leave the samples' other inputs out.")
        with self.autocast():
            output = self.links(*inputs)
        return self.score(int(number), output) if self.is_last else output.contiguous()


class PipelineExecutor:
    def __init__(
        self,
        links: Sequence[nn.Module],
        schedule: str,
        mesh: Mesh,
        autocast: Autocast,
        sync_gradients: Callable[[], None],
    ) -> None:
        self._mesh = mesh
        self._schedule_type = _SCHEDULES[schedule]
        self._sync_gradients = sync_gradients
        self._stage = _Stage(links, mesh.pipeline.rank == 0, mesh.pipeline.rank == mesh.pipeline.size - 1, autocast)
        # A `PipelineStage` fixes its shapes at its first step, and would compute nonsense with others.
        self._schedule_for = lru_cache(_SHAPES_KEPT)(self._new_schedule)

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        self._stage.microbatches, self._stage.score = microbatches, score
        shapes = tuple(tensor.shape for tensor in microbatches[0].input_tensors())
        numbers = torch.arange(len(microbatches))
        self._schedule_for(len(microbatches), shapes).step(number=numbers, target=numbers, return_outputs=False)
        self._sync_gradients()

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Relay each microbatch along the stages. A schedule's own `eval` would need them padded to one shape."""
        self._stage.microbatches, self._stage.score = microbatches, score
        for number in range(len(microbatches)):
            received = () if self._stage.is_first else (self._receive(),)
            output = self._stage(*received, number=torch.tensor(number))
            if not self._stage.is_last:
                self._send(output)

    def _new_schedule(self, microbatches: int, _shapes: object) -> PipelineScheduleSingle:
        axis = self._mesh.pipeline
        stage = PipelineStage(self._stage, axis.rank, axis.size, self._mesh.device, group=axis.group)
        # Scaling by the number of microbatches would make the loss a mean of means.
        return self._schedule_type(stage, microbatches, loss_fn=lambda loss, _: loss, scale_grads=False)

    def _send(self, tensor: Tensor) -> None:
        axis = self._mesh.pipeline
        dist.send_object_list([tensor.shape, tensor.dtype], group=axis.group, group_dst=axis.rank + 1)
        dist.send(tensor, group=axis.group, group_dst=axis.rank + 1)

    def _receive(self) -> Tensor:
        axis = self._mesh.pipeline
        description: list[Any] = [None, None]
        dist.recv_object_list(description, group=axis.group, group_src=axis.rank - 1)
        tensor = torch.empty(description[0], dtype=description[1], device=self._mesh.device)
        dist.recv(tensor, group=axis.group, group_src=axis.rank - 1)
        return tensor
