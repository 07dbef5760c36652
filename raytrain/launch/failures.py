"""What ended an attempt, whether another could do better, and what to tell the user."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, Self

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.errors import InputError, Mishap, RaytrainError, user_traceback
from raytrain.core.text import listed
from raytrain.launch.mailbox import Stall

Kind = Literal["error", "bad input", "timeout", "lost peer"]
_TIMEOUT = re.compile(r"Timed out waiting|Application timeout|collective operation timeout|wait timeout after")
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|pair closure)|ncclRemoteError", re.I | re.S
)
_RAYS_MEMORY_KILL = re.compile(r"OutOfMemoryError|running low on memory")
_RANKS_NAMED, _STACKS_SHOWN = 8, 3


class WorkersLost(Mishap):
    """A process or a node has died, through no fault that would repeat."""


class NoPlace(WorkersLost):
    """The workers never got their resources."""


class RankFailure(Exception):
    """A worker's exception as text: the driver may not be able to unpickle the user's classes."""

    def __init__(self, when: float, kind: Kind, message: str) -> None:
        super().__init__(when, kind, message)
        self.when, self.kind, self.message = when, kind, message

    @classmethod
    def of(cls, error: BaseException, rank: int, plan: Plan) -> Self:
        chain = list(_causes(error))
        explained = next((cause for cause in chain if isinstance(cause, RaytrainError)), None)
        message = f"Rank {rank}: {explained}" if explained else f"Rank {rank} failed:\n{user_traceback(error)}"
        text = "\n".join(map(str, chain))
        kind: Kind = "bad input" if isinstance(explained, InputError) else "error"
        if memory := next(filter(devices.is_out_of_memory, chain), None):
            message = f"Rank {rank} ran out of memory: {str(memory) or 'MemoryError'}\n{memory_advice(plan)}"
        elif _TIMEOUT.search(text):
            kind = "timeout"
        elif _LOST_PEER.search(text):
            kind = "lost peer"
        return cls(time.time(), kind, plan.experiment.redact(message))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def explain(failures: Mapping[int, Exception], stalls: Mapping[int, Stall], plan: Plan) -> RaytrainError:
    """Of what the ranks report, most is only a consequence of one rank's end."""
    raised = {rank: failure for rank, failure in failures.items() if isinstance(failure, RankFailure)}
    dead = sorted(failures.keys() - raised.keys())
    if faults := [rank for rank, failure in raised.items() if failure.kind in ("error", "bad input") and not dead]:
        first = min(faults, key=lambda rank: raised[rank].when)
        return _at(first, (InputError if raised[first].kind == "bad input" else RaytrainError)(raised[first].message))
    # NCCL's own timeout ends the process instead of raising.
    was_aborted = plan.workers.backend == "nccl" and any(s.seconds > 0.9 * _timeout_s(plan) for s in stalls.values())
    if was_aborted or any(failure.kind == "timeout" for failure in raised.values()):
        return stuck(stalls, plan)
    if starved := [rank for rank in dead if _RAYS_MEMORY_KILL.search(str(failures[rank]))]:
        return _at(starved[0], RaytrainError(f"Rank {starved[0]}'s machine ran out of memory.\n{memory_advice(plan)}"))
    if dead:
        return _at(dead[0], WorkersLost(f"The process of {_ranks(dead)} died."))
    return WorkersLost(f"The connection between the workers broke, as {_ranks(sorted(raised))} found.")


def explain_start(report: str, plan: Plan) -> RaytrainError:
    """Ray's report of workers that never began their work."""
    if _RAYS_MEMORY_KILL.search(report):
        return RaytrainError(f"A machine ran out of memory while the workers started.\n{memory_advice(plan)}")
    if re.search(r"startup timed out", report):
        return NoPlace("The cluster found no place for the workers.")
    if re.search(r"actor (died|is dead|is temporarily unavailable)|failed to initialize", report) or _LOST_PEER.search(
        report
    ):
        return WorkersLost("A worker died while they started.")
    return RaytrainError(f"The workers could not be started. {report}")


def is_overdue(stalls: Mapping[int, Stall], plan: Plan) -> bool:
    return any(stall.after_step is not None and stall.seconds >= _timeout_s(plan) for stall in stalls.values())


def stuck(stalls: Mapping[int, Stall], plan: Plan) -> RaytrainError:
    busy = {rank: stall for rank, stall in stalls.items() if not stall.waits_for_others}
    silent = [rank for rank in range(plan.degrees.workers) if rank not in stalls]
    lines = [f"Timed out: the workers made no headway for {_timeout_s(plan):g} s."]
    if silent and not busy:
        lines += [f"There is no answer from {_ranks(silent)}. `raytrain logs --rank {silent[0]}` may show its stack."]
    else:
        lines += [] if busy else ["All of them wait for the others, so they may be calling different collectives."]
        by_stack = defaultdict(list)
        for rank, stall in sorted((busy or stalls).items()):
            by_stack[stall.stack].append(rank)
        for stack, ranks in sorted(by_stack.items(), key=lambda group: len(group[1]))[:_STACKS_SHOWN]:
            lines += [f"{_ranks(ranks).capitalize()} {'are' if ranks[1:] else 'is'} stuck at:", stack]
    lines += ["If so long a wait is expected, raise parallel.timeout."]
    return _at(min(busy or silent, default=None), RaytrainError(plan.experiment.redact("\n".join(lines))))


def memory_advice(plan: Plan) -> str:
    performance, degrees = plan.experiment.performance, plan.degrees
    helps = {
        f"parallel.micro_batch_size below {plan.micro_batch_size}": plan.micro_batch_size > 1,
        "performance.activation_checkpointing=full": plan.layout.recompute != "full",
        "parallel.shard=true": degrees.shard < degrees.data,
        "performance.offload=true": plan.workers.gpu and not performance.offload,
        "performance.precision=bf16": plan.precision == "fp32",
        "checkpoint.background=false": not plan.workers.gpu and plan.experiment.checkpoint.background,
        "more workers in parallel.tensor or parallel.pipeline": True,
    }
    return f"The same run can go on with less: try {listed(text for text, applies in helps.items() if applies)}."


def _timeout_s(plan: Plan) -> float:
    return plan.experiment.parallel.timeout_s


def _ranks(ranks: list[int]) -> str:
    more = [f"{len(ranks) - _RANKS_NAMED} more"] * (len(ranks) > _RANKS_NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {listed([*ranks[:_RANKS_NAMED], *more], 'and')}"


def _at(rank: int | None, error: RaytrainError) -> RaytrainError:
    error.rank = rank
    return error
