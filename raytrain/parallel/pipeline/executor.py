"""Running a model whose stages are on different ranks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining

from raytrain.config.layout import CHUNKED_SCHEDULES
from raytrain.config.plan import Pipeline
from raytrain.core.batch import Batch
from raytrain.core.errors import InputError
from raytrain.parallel.executor import Score
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.pipeline.deferred import DeferredGradients
from raytrain.parallel.pipeline.stages import StageModule, signature
from raytrain.parallel.recompute import remember_buffers

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
}
# A schedule keeps receive buffers for all its microbatches, so only those of a few shapes are kept.
_SHAPES_KEPT = 4


class PipelineExecutor:
    averages_unsharded_weights = False  # classic DDP works under 1F1B only

    def __init__(
        self, stages: Sequence[StageModule], pipeline: Pipeline, mesh: Mesh, deferred: DeferredGradients | None
    ) -> None:
        self.stages, self._pipeline, self._mesh, self._deferred = stages, pipeline, mesh, deferred
        # A `PipelineStage` fixes its shapes at its first step, and would compute nonsense with others.
        self._schedule_for = lru_cache(_SHAPES_KEPT)(self._new_schedule)

    def forward_backward(self, microbatches: Sequence[Batch], score: Score) -> None:
        self._hand_out(microbatches, score)
        schedule = self._schedule_for(len(microbatches), signature(microbatches[0]))
        # The last stage has scored already, but a schedule insists on a target.
        schedule.step(target=torch.zeros(len(microbatches)), return_outputs=False)

    def forward(self, microbatches: Sequence[Batch], score: Score) -> None:
        """Relay each microbatch along the stages. A schedule's own `eval` needs one shape, and fails under `zbv`."""
        self._hand_out(microbatches, score)
        ranks, own = [stage.rank for stage in self._pipeline.stages], self._mesh.pipeline.rank
        for number in range(len(microbatches)):
            activations: Sequence[Tensor] = ()
            for stage in self.stages:
                if stage.index > 0 and ranks[stage.index - 1] != own:
                    activations = self._receive(ranks[stage.index - 1])
                stage.number = number
                activations = stage(*activations)
                if not stage.is_last and ranks[stage.index + 1] != own:
                    self._send(activations, ranks[stage.index + 1])

    def _hand_out(self, microbatches: Sequence[Batch], score: Score) -> None:
        for stage in self.stages:
            stage.microbatches, stage.score, stage.number = microbatches, score, None

    def _new_schedule(self, microbatches: int, _signature: str) -> Any:
        stages = [_Stage(stage, len(self._pipeline.stages), self._mesh, self._deferred) for stage in self.stages]
        name = self._pipeline.schedule
        # Scaling by the number of microbatches would make the loss a mean of means.
        return _SCHEDULES[name](
            stages if name in CHUNKED_SCHEDULES else stages[0], microbatches, lambda loss, _: loss, scale_grads=False
        )

    def _send(self, tensors: Sequence[Tensor], to: int) -> None:
        group = self._mesh.pipeline.group
        dist.send_object_list([[(tensor.shape, tensor.dtype) for tensor in tensors]], group=group, group_dst=to)
        for tensor in tensors:
            dist.send(tensor, group=group, group_dst=to)

    def _receive(self, source: int) -> list[Tensor]:
        group = self._mesh.pipeline.group
        description: list[Any] = [None]
        dist.recv_object_list(description, group=group, group_src=source)
        tensors = [torch.empty(shape, dtype=dtype, device=self._mesh.device) for shape, dtype in description[0]]
        for tensor in tensors:
            dist.recv(tensor, group=group, group_src=source)
        return tensors


class _Stage(pipelining.PipelineStage):
    """Tells its module which microbatch is due, and undoes the trial run with which torch learns the shapes."""

    def __init__(self, module: StageModule, count: int, mesh: Mesh, deferred: DeferredGradients | None) -> None:
        builder = deferred.take if deferred else None
        super().__init__(module, module.index, count, mesh.device, group=mesh.pipeline.group, dw_builder=builder)
        self._module = module
        self._shapes: list[list[int]] = []
        self._undo_trial: list[Callable[[], object]] = [remember_buffers(module), *([builder] if builder else [])]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if self._undo_trial:
            self._shapes = module.sent_shapes
            while self._undo_trial:
                self._undo_trial.pop()()
        module.number = fwd_chunk_id
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        if module.sent_shapes != self._shapes:  # torch would send them all the same, into buffers of another size
            raise InputError(
                f"Stage {module.index} gave the shapes {module.sent_shapes} where it had given {self._shapes}: they "
                "depend on the data's values. Let parallel.split cut where they follow from the batch's shape."
            )
        return output
