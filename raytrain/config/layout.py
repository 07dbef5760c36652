"""The arithmetic of spreading a batch and a model over workers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.config.schema.running import ActivationCheckpointing, Parallel, Schedule

CHUNKED_SCHEDULES = ("interleaved", "zero_bubble", "zbv")
_LONG_SEQUENCE = 16384


@dataclass(frozen=True)
class Degrees:
    """The number of workers along each axis."""

    data: int = 1
    pipeline: int = 1
    tensor: int = 1
    shard: int = 1
    """Of the `copies`, how many share one copy of the weights."""
    context: int = 1
    expert: int = 1
    """Of the data-parallel workers, how many share out one set of experts."""

    @property
    def copies(self) -> int:
        """The workers that run the same weights on other tokens."""
        return self.data * self.context

    @property
    def expert_shard(self) -> int:
        """What the expert axis leaves of `shard`, for an expert's weights."""
        return 1 if self.shard % self.expert else self.shard // self.expert

    @property
    def workers(self) -> int:
        return self.copies * self.pipeline * self.tensor

    @property
    def strides(self) -> dict[str, int]:
        """How far apart the ranks of neighbours are along each axis, the farthest first."""
        return {
            "pipeline": self.copies * self.tensor,
            "data": self.context * self.tensor,
            "context": self.tensor,
            "tensor": 1,
        }


@dataclass(frozen=True)
class Layout:
    """All that `parallel: auto` chooses."""

    degrees: Degrees
    sequence: bool
    schedule: Schedule
    stages: int
    micro_batch_size: int
    activation_checkpointing: ActivationCheckpointing

    @property
    def chunks(self) -> int:
        return self.stages // self.degrees.pipeline

    @property
    def is_zero_bubble(self) -> bool:
        return self.degrees.pipeline > 1 and self.schedule in ("zero_bubble", "zbv")

    def defers_gradients(self, *, is_compiled: bool) -> bool:
        """Whether those of weights fill idle time. A compiled block has one backward graph, which cannot be split."""
        return self.is_zero_bubble and not is_compiled

    def microbatches(self, global_batch_size: int) -> int:
        return global_batch_size // self.degrees.data // self.micro_batch_size

    def settings(self) -> dict[str, int | str]:
        """As an experiment would state it."""
        sizes = self.degrees
        return {
            "parallel.data": sizes.data,
            "parallel.shard": sizes.shard > 1 and sizes.shard,
            "parallel.expert": sizes.expert,
            "parallel.context": sizes.context,
            "parallel.tensor": sizes.tensor,
            "parallel.sequence": self.sequence,
            "parallel.pipeline": sizes.pipeline,
            "parallel.schedule": self.schedule,
            "parallel.chunks": self.chunks,
            "parallel.micro_batch_size": self.micro_batch_size,
            "performance.activation_checkpointing": self.activation_checkpointing,
        }


def partitions(parallel: Parallel, workers: int, batch: int | None = None, length: int = 0) -> Iterator[Parallel]:
    """Each way to fill in the degrees and the schedule that are `auto`, the plainest first. Not all can work.

    Those that cannot divide the global `batch` are left out at once: an elastic range has up to a million.
    `length` is that of a sequence.
    """
    micro = 1 if parallel.micro_batch_size == "auto" else parallel.micro_batch_size

    def options(stated: int | str, of: int) -> list[int]:
        return [size for size in divisors(of) if stated in ("auto", size)]

    contexts = 1 if parallel.context == "auto" and length < _LONG_SEQUENCE else parallel.context
    for context in options(contexts, workers):
        for pipeline in options(parallel.pipeline, workers // context):
            is_open = parallel.schedule == "auto" and pipeline > 1
            for tensor in options(parallel.tensor, workers // context // pipeline):
                data = workers // context // pipeline // tensor
                if parallel.data in ("auto", data) and not (batch or 0) % (data * micro):
                    sizes = {"data": data, "pipeline": pipeline, "tensor": tensor, "context": context}
                    for schedule in ("1f1b", "gpipe", *CHUNKED_SCHEDULES) if is_open else [schedule_of(parallel)]:
                        yield parallel.model_copy(update=sizes | {"schedule": schedule})


def degrees(parallel: Parallel, workers: int | None) -> Degrees:
    """The first `auto` degree takes all that the others leave. If the stated ones do not divide `workers`, the product
    will differ from it."""
    stated = {axis: getattr(parallel, axis) for axis in ("data", "pipeline", "tensor", "context")}
    group, expert = (1 if isinstance(size, bool | str) else size for size in (parallel.shard, parallel.expert))
    sizes = {axis: 1 if size == "auto" else int(size) for axis, size in stated.items()}
    if parallel.data == "auto":
        sizes["data"] = math.lcm(group // math.gcd(group, sizes["context"]), expert)
    free = next((axis for axis, size in stated.items() if size == "auto"), None)
    if free and workers:
        sizes[free] = max(1, workers // math.prod(size for axis, size in sizes.items() if axis != free))
    shard = sizes["data"] * sizes["context"] if parallel.shard is True else group
    return Degrees(**sizes, shard=shard, expert=expert)


def schedule_of(parallel: Parallel) -> Schedule:
    return "1f1b" if parallel.schedule == "auto" else parallel.schedule


def stage_count(parallel: Parallel, pipeline: int) -> int:
    if pipeline == 1:
        return 1
    if parallel.chunks != "auto":
        return pipeline * parallel.chunks
    if parallel.schedule not in CHUNKED_SCHEDULES:
        return pipeline
    implied = 0 if parallel.split == "auto" or parallel.schedule == "zbv" else math.ceil(len(parallel.split) / pipeline)
    return pipeline * max(2, implied)


def rank_of_stage(stage: int, pipeline: int, schedule: Schedule) -> int:
    """Stages go round the workers, except under `zbv`, where they go out and come back."""
    lap, place = divmod(stage, pipeline)
    return pipeline - 1 - place if schedule == "zbv" and lap % 2 else place


def microbatch_need(schedule: Schedule, pipeline: int, microbatches: int) -> str | None:
    """What the schedule needs, if it cannot run this many microbatches."""
    if schedule in ("interleaved", "zero_bubble") and microbatches % pipeline:
        return f"a multiple of {pipeline} microbatches"
    if schedule in ("1f1b", "zbv") and microbatches < pipeline:
        return f"at least {pipeline} microbatches"
    return None


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def splittable_length(data: object, loss: object) -> int:
    """The sequence length, if context parallelism may split the sequences, and otherwise 0."""
    may_split = getattr(loss, "is_supervised", True) and not getattr(data, "task", None)
    return (getattr(data, "sequence_length", None) or 0) if may_split else 0
