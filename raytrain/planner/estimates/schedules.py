"""What pipeline schedules hold and how long they idle."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.config.layout import Layout, rank_of_stage


def in_flight(layout: Layout, microbatches: int, rank: int) -> int:
    """The most forward passes of a worker's stages that wait for their backward pass."""
    workers, chunks = layout.degrees.pipeline, layout.chunks
    later = workers - 1 - rank
    most = {
        "gpipe": microbatches,
        "1f1b": later + 1,
        "interleaved": (chunks - 1) * workers + 2 * later + 1,
        "zero_bubble": (chunks - 1) * workers + later + 1,
        "zbv": 2 * workers,
    }
    return min(most[layout.schedule], microbatches * chunks) if workers > 1 else 1


@dataclass(frozen=True)
class _Pass:
    kind: str
    stage: int
    microbatch: int


def timeline(layout: Layout, microbatches: int) -> list[str]:
    """For each worker, what it does in each unit of time, if all stages cost the same.

    `F` is a forward pass, `B` a backward pass, `W` its weight gradients if they are put off, and a dot is idle.
    """
    workers, last = layout.degrees.pipeline, layout.stages - 1
    lengths = {"F": 1, "B": 1, "W": 1} if layout.is_zero_bubble else {"F": 1, "B": 2}
    ends: dict[_Pass, int] = {}
    lines = [""] * workers

    def is_ready(one: _Pass, now: int) -> bool:
        before = {
            "F": _Pass("F", one.stage - 1, one.microbatch),
            "B": _Pass("F", last, one.microbatch) if one.stage == last else _Pass("B", one.stage + 1, one.microbatch),
            "W": _Pass("B", one.stage, one.microbatch),
        }[one.kind]
        return before.stage < 0 or ends.get(before, now + 1) <= now

    queues = [{kind: list(_passes(layout, microbatches, rank, kind)) for kind in lengths} for rank in range(workers)]
    now = 0
    while any(queue for own in queues for queue in own.values()):
        for rank, own in enumerate(queues):
            if len(lines[rank]) > now:
                continue
            unfinished = len(own["W" if layout.schedule == "zbv" else "B"]) - len(own["F"])
            has_room = unfinished < in_flight(layout, microbatches, rank)
            if layout.schedule == "zbv":
                allowed = [*own["B"], *(one for one in own["F"] if one.stage >= workers or has_room), *own["W"]]
            else:
                allowed = [*(own["F"][:1] if own["F"] and has_room else own["B"][:1]), *own.get("W", [])[:1]]
            if one := next((one for one in allowed if is_ready(one, now)), None):
                own[one.kind].remove(one)
                ends[one] = now + lengths[one.kind]
            lines[rank] += one.kind * lengths[one.kind] if one else "."
        now += 1
    return [line.ljust(max(map(len, lines)), ".") for line in lines]


def _passes(layout: Layout, microbatches: int, rank: int, kind: str) -> Iterator[_Pass]:
    """A worker's stages take turns, each with as many microbatches as there are workers."""
    workers = layout.degrees.pipeline
    own = [stage for stage in range(layout.stages) if rank_of_stage(stage, workers, layout.schedule) == rank]
    turn = 1 if layout.schedule == "zbv" else workers
    for first in range(0, microbatches, turn):
        for stage in own if kind == "F" else reversed(own):
            yield from (_Pass(kind, stage, number) for number in range(first, min(first + turn, microbatches)))
