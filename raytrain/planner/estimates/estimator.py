"""From a layout to its estimate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from raytrain.config.estimate import Estimate, Memory
from raytrain.config.layout import Layout
from raytrain.config.plan import Pipeline
from raytrain.config.schema.base import seconds
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import HuggingFace, UserModel
from raytrain.config.schema.running import Schedule
from raytrain.core import devices
from raytrain.core.module_tensors import is_within
from raytrain.planner.acceleration import Acceleration
from raytrain.planner.balance import balance, stage_cost
from raytrain.planner.estimates.anatomy import Anatomy, Cost
from raytrain.planner.estimates.machine import Machine
from raytrain.planner.estimates.memory import tensor_memory
from raytrain.planner.estimates.shares import Case, Share, shares_of
from raytrain.planner.estimates.timing import step_time

_WORKER_BYTES, _COMPILER_BYTES, _TRANSFORMERS_BYTES = 540e6, 150e6, 100e6
_HEAP_GAPS = 0.1
"""Freed memory that the allocator keeps, as a share of the tensors."""


class Estimator:
    def __init__(
        self,
        experiment: Experiment,
        anatomy: Anatomy,
        precision: str,
        steps: int,
        accelerate: Callable[[Layout], Acceleration],
    ) -> None:
        self.anatomy, self._experiment, self._steps, self._accelerate = anatomy, experiment, steps, accelerate
        self._number_bytes = devices.dtype_of(precision).itemsize
        self._costs, self._balanced, self._shares = cache(self._costs_on), cache(self._balance), cache(self._share_out)

    def estimate(self, layout: Layout, machine: Machine, pipeline: Pipeline | None = None) -> Estimate:
        """Without the `pipeline`'s own cuts, it assumes balanced ones, and leaves out stages that cannot be fullest."""
        anatomy, degrees, faster = self.anatomy, layout.degrees, self._accelerate(layout)
        share_of_batch = self._experiment.train.global_batch_size // degrees.data
        starts = self._starts_of(pipeline) if pipeline else self._balanced(layout.stages, share_of_batch)
        shares = self._shares(degrees.tensor, layout.sequence, starts, degrees.pipeline, layout.schedule == "zbv")
        is_split = anatomy.output == "split" and not self._experiment.reads_logits
        case = Case(
            self._experiment,
            machine,
            layout,
            self._number_bytes,
            rows=anatomy.rows * layout.micro_batch_size,
            classes=anatomy.classes / (degrees.tensor if is_split or faster.fused_head else 1),
            is_compiled=faster.compile,
            is_fused=faster.fused_head is not None,
            is_replayed=faster.cuda_graphs,
        )
        spent, traffic = step_time(case, shares)
        ranks = range(len(shares)) if pipeline else _first_and_last_of_each(shares)
        memory = [tensor_memory(case, shares[rank], rank) for rank in ranks]
        if not machine.gpu:
            memory = [self._with_process(case, one, sum(spent.values())) for one in memory]
        return Estimate(layout, tuple(memory), machine.memory, traffic, spent)

    def _with_process(self, case: Case, memory: Memory, step_seconds: float) -> Memory:
        """A CPU's memory is also the host's."""
        model, checkpoint = self._experiment.model, self._experiment.checkpoint
        process = _WORKER_BYTES + _HEAP_GAPS * memory.tensors + _COMPILER_BYTES * case.is_compiled
        process += _TRANSFORMERS_BYTES * isinstance(model, HuggingFace)
        period = checkpoint.every if isinstance(checkpoint.every, int) else seconds(checkpoint.every) / step_seconds
        if checkpoint.background and period < self._steps:
            degrees = case.layout.degrees
            process += (memory.weights + memory.optimizer) * degrees.shard / degrees.data
        if isinstance(model, HuggingFace | UserModel):  # each worker builds all of it first
            process = max(process, _WORKER_BYTES + 4 * Cost.total(self._costs(1, False)).weights - memory.tensors)
        return replace(memory, process=process)

    def _costs_on(self, tensor: int, sequence: bool) -> list[Cost]:
        return [part.on(tensor, sequence) for part in self.anatomy.parts]

    def _balance(self, stages: int, samples: int) -> tuple[int, ...]:
        costs, tied = self._costs(1, False), self.anatomy.tied.on(1, False).weights
        loads = [
            stage_cost(samples * (cost.products + cost.attention), cost.weights + tied * (cost is costs[-1]))
            for cost in costs
        ]
        return tuple(balance(loads, stages)) if stages <= len(loads) else self._crowded(stages)

    def _crowded(self, stages: int) -> tuple[int, ...]:
        """Cuts within blocks are taken to lie between them."""
        return tuple(stage * len(self.anatomy.parts) // stages for stage in range(stages))

    def _starts_of(self, pipeline: Pipeline) -> tuple[int, ...]:
        names, starts = [part.name for part in self.anatomy.parts], [0]
        for begins in pipeline.starts:
            later = range(starts[-1], len(names))
            related = (place for place in later if is_within(names[place], begins) or is_within(begins, names[place]))
            starts.append(next(related, starts[-1]))
        return tuple(starts)

    def _share_out(self, tensor: int, sequence: bool, starts: Sequence[int], workers: int, is_v: bool) -> list[Share]:
        """Equal shares are one object, so that they are timed once."""
        schedule: Schedule = "zbv" if is_v else "interleaved"
        tied = self.anatomy.tied.on(tensor, sequence)
        shares = shares_of(self.anatomy, self._costs(tensor, sequence), tied, starts, workers, schedule)
        return [shares[shares.index(share)] for share in shares]


def _first_and_last_of_each(shares: Sequence[Share]) -> set[int]:
    places = [(id(share), rank) for rank, share in enumerate(shares)]
    return {*dict(places).values(), *dict(reversed(places)).values()}
