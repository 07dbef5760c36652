"""A lazy, ordered `map` through Ray Data. Results that come early wait on the driver's disk."""

import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import ray
import ray.data

from raytrain.core.errors import TransientError
from raytrain.core.text import first_line
from raytrain.planner.resources import Resources

_BLOCK_BYTES = 8 << 20
"""A private cluster's object store is small."""
_RESULT, _DONE, _UNSEEN = range(3)


def map_on_cluster(
    resources: Resources,
    warn: Callable[[str], None],
    function: Callable[[Any], Iterable[Any]],
    tasks: Sequence[Any],
    *,
    on_gpus: bool,
) -> Iterator[Iterable[Any]]:
    """A task whose `files` are on the driver's disk alone is left to the driver."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    items = [{"place": place, "task": pickle.dumps((task, _view_of(task)))} for place, task in enumerate(tasks)]
    dataset = ray.data.from_items(items, override_num_blocks=len(items))
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    dataset.context.target_max_block_size = _BLOCK_BYTES
    apply = partial(_apply, function, has_idle_cpus=len(tasks) < resources.total("CPU"))
    needs = {"num_gpus": 1, "max_calls": 0} if on_gpus and resources.total("GPU") else {}
    rows = iter(dataset.map_batches(apply, batch_size=None, **needs).iter_rows())
    ends: dict[int, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:

        def results_of(place: int) -> Iterator[Any]:
            for number in count():
                while not (file := Path(folder, f"{place}-{number}")).exists():
                    if place in ends and ends[place]["kind"] == _UNSEEN:
                        warn("Some of the cluster's nodes do not see the files, so the driver does their share.")
                        yield from function(tasks[place])
                    if place in ends and ends[place]["number"] == number:
                        return
                    if (row := _next_of(rows))["kind"] == _RESULT:
                        Path(folder, f"{row['place']}-{row['number']}").write_bytes(row["result"])
                    else:
                        ends[row["place"]] = row
                yield pickle.loads(file.read_bytes())
                file.unlink()

        yield from map(results_of, range(len(tasks)))


def _next_of(rows: Iterator[dict[str, Any]]) -> dict[str, Any]:
    try:
        return next(rows)
    except ray.exceptions.RayError as error:
        reason = first_line(getattr(error, "cause", None) or error)
        raise TransientError(f"Ray Data failed: {reason} Run this again, or have the driver do the work.") from None


def _view_of(task: Any) -> list[tuple[int, int] | None]:
    """Equal on two machines that share the files."""
    found = (file.local.stat() if file.local.is_file() else None for file in task.files if file.local)
    return [status and (status.st_size, status.st_mtime_ns) for status in found]


def _apply(function: Callable[[Any], Iterable[Any]], batch: Any, *, has_idle_cpus: bool) -> Iterator[dict[str, Any]]:
    # Even a pool of one thread pays: it allocates from a heap of its own, faster than from Python's fragmented one.
    os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS="0" if has_idle_cpus else "1")
    for place, pickled in zip(batch["place"], batch["task"], strict=True):
        (task, view), number = pickle.loads(pickled), 0
        is_seen = _view_of(task) == view
        for result in function(task) if is_seen else ():
            yield {"place": [place], "number": [number], "kind": [_RESULT], "result": [pickle.dumps(result)]}
            number += 1
        yield {"place": [place], "number": [number], "kind": [_DONE if is_seen else _UNSEEN], "result": [b"."]}
