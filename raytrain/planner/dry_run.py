"""A plan's real model, built, parallelized and run forward and backward, with neither memory nor other workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.core.errors import RaytrainError, user_traceback
from raytrain.data.context import ContextSlices
from raytrain.engine.objectives.accumulator import LossAccumulator
from raytrain.engine.objectives.objective import Objective
from raytrain.models.modes import set_training_mode
from raytrain.parallel.build import parallelize
from raytrain.parallel.executor import Score
from raytrain.parallel.fakes import NEEDS_DATA, Fakes
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.pipeline.executor import PipelineExecutor
from raytrain.tensors.batch import Batch, map_tensors, tensors_in
from raytrain.tensors.model_spec import ModelSpec

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class StageRun:
    stage: int
    rank: int
    parameters: int
    """That the rank holds, for all of its stages."""
    sends: list[list[int]]
    """The shapes that go to the next stage."""


def run_dry(plan: Plan, spec: ModelSpec, microbatch: Batch) -> list[StageRun]:
    """Raises `RaytrainError` with what a worker would have raised."""
    plan, runs = replace(plan, compile=False), []
    received: list[Tensor] = []
    places = [stage.rank for stage in plan.pipeline.stages] if plan.pipeline else [0]
    for stage, place in enumerate(places):
        rank = place * plan.degrees.strides["pipeline"]
        with _explained(stage, rank), _alone_among(plan.degrees.workers, rank):
            parameters, received = _run_stage(plan, spec, microbatch, stage, received)
        runs.append(StageRun(stage, rank, parameters, [list(tensor.shape) for tensor in received]))
    return runs


def _run_stage(
    plan: Plan, spec: ModelSpec, microbatch: Batch, index: int, received: Sequence[Tensor]
) -> tuple[int, list[Tensor]]:
    fakes, mesh = Fakes(_CPU), Mesh(plan.degrees, _CPU, timeout_s=60)
    twin = replace(spec, module=fakes.twin_of(spec.module), frozen_base={})
    set_training_mode(twin)
    if (ranks := plan.degrees.context) > 1:
        microbatch = ContextSlices(0, ranks, microbatch.size, ends_at_last_label=False).of(microbatch)
    batch = spec.adapt(microbatch)
    args, kwargs, target = map_tensors(fakes.like, (batch.args, batch.kwargs, batch.target))
    batch = Batch(batch.row_count, args, kwargs, target, is_slice=batch.is_slice)
    sent: Sequence[Tensor] = ()
    with fakes.running():
        model = parallelize(twin, plan, mesh)
        score: Score = _of_any_output  # what post-training adds to a pass needs real values
        if not plan.experiment.data.needs_loss:
            score = LossAccumulator(Objective.of_parallel_model(plan, model), plan, mesh, [batch], loss_scale=1).score
        if isinstance(model.executor, PipelineExecutor):  # a schedule needs real answers from the other stages
            stage = next(stage for stage in model.executor.stages if stage.index == index)
            stage.microbatches, stage.score, stage.number = [batch], score, 0
            output = stage(*(fakes.like(tensor).requires_grad_(tensor.requires_grad) for tensor in received))
            sent = () if stage.is_last else output
            ends = [tensor for tensor in sent or [output] if tensor.requires_grad]
            torch.autograd.backward(ends, [torch.ones_like(tensor) for tensor in ends])
        else:
            model.executor.forward_backward([batch], score)
    return sum(weight.chunk.tensor.numel() for weight in model.weights.values()), list(sent)


def _of_any_output(_number: int, output: object) -> Tensor:
    return tensors_in(output)[0].sum()


@contextmanager
def _alone_among(workers: int, rank: int) -> Iterator[None]:
    """Collectives return at once. Importing this module of torch's is the only way to that backend."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=workers)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _explained(stage: int, rank: int) -> Iterator[None]:
    try:
        yield
    except NEEDS_DATA as error:
        raise RaytrainError(
            f"A dry run has no values, and the model or its loss reads some:\n{user_traceback(error)}\n"
            "That is no fault. `raytrain verify` checks a layout with real values."
        ) from None
    except Exception as error:
        cause = str(error) if isinstance(error, RaytrainError) else user_traceback(error)
        raise RaytrainError(f"The dry run failed in stage {stage}, on rank {rank}:\n{cause}") from None
