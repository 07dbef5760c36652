"""From a layout to its estimate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from raytrain.config.estimate import Estimate, Memory
from raytrain.config.layout import Layout
from raytrain.config.plan import Pipeline
from raytrain.config.schema.base import seconds
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import HuggingFace
from raytrain.config.schema.running import Schedule
from raytrain.planner.acceleration import Acceleration
from raytrain.planner.balance import balance, stage_cost
from raytrain.planner.estimates.cost_profile import Cost, CostProfile
from raytrain.planner.estimates.machine import Machine
from raytrain.planner.estimates.memory import state_bytes, tensor_memory
from raytrain.planner.estimates.shares import Case, Share, shares_of
from raytrain.planner.estimates.timing import step_time
from raytrain.planner.estimates.trial import trial_memory
from raytrain.tensors import devices
from raytrain.tensors.module_tensors import is_within

_WORKER_BYTES, _COMPILER_BYTES, _TRANSFORMERS_BYTES = 540e6, 150e6, 100e6
_GPU_WORKER_BYTES = 6 * 2**30
"""With CUDA's libraries, NCCL's buffers and the data loader."""
_HEAP_GAPS = 0.1
"""Freed memory that the allocator keeps, as a share of the tensors."""


class Estimator:
    def __init__(
        self,
        experiment: Experiment,
        cost_profile: CostProfile,
        precision: str,
        steps: int,
        accelerate: Callable[[Layout], Acceleration],
        frozen_bytes: float = 0,
    ) -> None:
        """`frozen_bytes` are those of a teacher or a reference model."""
        self._frozen_bytes = frozen_bytes
        self.cost_profile, self._experiment, self._steps, self._accelerate = cost_profile, experiment, steps, accelerate
        self._number_bytes = devices.dtype_of(precision).itemsize
        self._costs, self._balanced, self._shares = cache(self._costs_on), cache(self._balance), cache(self._share_out)

    def estimate(self, layout: Layout, machine: Machine, pipeline: Pipeline | None = None) -> Estimate:
        """Without the `pipeline`'s own cuts, it assumes balanced ones, and leaves out stages that cannot be fullest."""
        cost_profile, degrees, faster = self.cost_profile, layout.degrees, self._accelerate(layout)
        share_of_batch = self._experiment.train.global_batch_size // degrees.data
        starts = self._starts_of(pipeline) if pipeline else self._balanced(layout.stages, share_of_batch)
        shares = self._shares(
            degrees.tensor, layout.sequence, degrees.expert, starts, degrees.pipeline, layout.schedule == "zbv"
        )
        is_split = cost_profile.output == "split" and not self._experiment.needs_whole_logits
        case = Case(
            self._experiment,
            machine,
            layout,
            self._number_bytes,
            rows=cost_profile.rows * layout.micro_batch_size / degrees.context,
            classes=cost_profile.classes / (degrees.tensor if is_split or faster.fused_head else 1),
            is_compiled=faster.compile,
            is_fused=faster.fused_head is not None,
            is_replayed=faster.cuda_graphs,
            has_balance_loss=cost_profile.has_balance_loss,
        )
        spent, traffic = step_time(case, shares)
        ranks = range(len(shares)) if pipeline else _first_and_last_of_each(shares)
        memory = tuple(self._memory(case, shares[rank], rank, sum(spent.values())) for rank in ranks)
        return Estimate(layout, memory, machine.memory, traffic, spent)

    def _memory(self, case: Case, share: Share, rank: int, step_seconds: float) -> Memory:
        """With what the worker holds in the host's memory, which for one on a CPU is all the same memory."""
        experiment, trial = self._experiment, trial_memory(case, share, self.cost_profile)
        memory, (saved, offloaded) = tensor_memory(case, share, rank, trial.device), state_bytes(case, share)
        degrees, shadows = case.layout.degrees, experiment.loss.keeps_initial_weights + bool(experiment.train.ema)
        in_shadows = shadows * 4 * share.stored("trained", degrees)
        beside = in_shadows + self._frozen_bytes / (degrees.pipeline * degrees.tensor * degrees.shard)
        memory = replace(memory, weights=memory.weights + beside, tensors=memory.tensors + beside)
        saved += in_shadows * degrees.shard / degrees.copies
        every = experiment.checkpoint.every
        period = every if isinstance(every, int) else seconds(every) / step_seconds
        libraries = _COMPILER_BYTES * case.is_compiled + _TRANSFORMERS_BYTES * isinstance(experiment.model, HuggingFace)
        built = self.cost_profile.loaded
        if case.machine.gpu:
            # This sizes pods, so it does not count on a run's ending before its first save.
            training = saved * experiment.checkpoint.background + offloaded * experiment.performance.offload
            return replace(memory, host=_GPU_WORKER_BYTES + libraries + max(training, built, trial.host))
        training = _HEAP_GAPS * memory.tensors + saved * (experiment.checkpoint.background and period < self._steps)
        return replace(memory, process=_WORKER_BYTES + max(libraries + training, built - memory.tensors))

    def _costs_on(self, tensor: int, sequence: bool, expert: int = 1) -> list[Cost]:
        return [part.on(tensor, sequence, expert) for part in self.cost_profile.parts]

    def _balance(self, stages: int, samples: int) -> tuple[int, ...]:
        costs, tied = self._costs(1, False), self.cost_profile.tied.on(1, False).weights
        loads = [
            stage_cost(samples * (cost.products + cost.attention), cost.weights + tied * (cost is costs[-1]))
            for cost in costs
        ]
        return tuple(balance(loads, stages)) if stages <= len(loads) else self._crowded(stages)

    def _crowded(self, stages: int) -> tuple[int, ...]:
        """Cuts within blocks are taken to lie between them."""
        return tuple(stage * len(self.cost_profile.parts) // stages for stage in range(stages))

    def _starts_of(self, pipeline: Pipeline) -> tuple[int, ...]:
        names, starts = [part.name for part in self.cost_profile.parts], [0]
        for begins in pipeline.starts:
            later = range(starts[-1], len(names))
            related = (place for place in later if is_within(names[place], begins) or is_within(begins, names[place]))
            starts.append(next(related, starts[-1]))
        return tuple(starts)

    def _share_out(
        self, tensor: int, sequence: bool, expert: int, starts: Sequence[int], workers: int, is_v: bool
    ) -> list[Share]:
        """Equal shares are one object, so that they are timed once."""
        schedule: Schedule = "zbv" if is_v else "interleaved"
        tied = self.cost_profile.tied.on(tensor, sequence)
        shares = shares_of(
            self.cost_profile, self._costs(tensor, sequence, expert), tied, starts, workers, schedule, expert
        )
        return [shares[shares.index(share)] for share in shares]


def _first_and_last_of_each(shares: Sequence[Share]) -> set[int]:
    places = [(id(share), rank) for rank, share in enumerate(shares)]
    return {*dict(places).values(), *dict(reversed(places)).values()}
