"""Admission: becoming a run's only writer, although other submits may want the same run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.variants import space_of
from raytrain.core.errors import TransientError
from raytrain.runs.catalog import Match, create_run
from raytrain.runs.folder import RunFolder
from raytrain.runs.heartbeat import locked
from raytrain.storage.location import Location, is_disk_full

T = TypeVar("T")
_ROOM_TO_BEGIN_BYTES = 1 << 20


class _StaleMatchError(Exception):
    pass


class Admission:
    """Planning lies between finding a match and claiming its run, and takes too long to hold a lock over."""

    def __init__(self, experiment: Experiment, find: Callable[[], Match]) -> None:
        self._experiment, self._find = experiment, find
        self.match = find()

    @contextmanager
    def turn(self, **info: Any) -> Iterator[RunFolder]:
        """Gives the run, made now if it is new. No other submit matches it until the block has its lease."""
        experiment, match, storage = self._experiment, self.match, Location(self._experiment.storage)
        if match.run and not match.run.location.has_room(_ROOM_TO_BEGIN_BYTES):
            _make_room(match.run, experiment)
        with ExitStack() as lock:
            try:
                lock.enter_context(locked(storage / experiment.name))
            except OSError as error:
                hint = "Make room, and submit again." if is_disk_full(error) else storage.hint
                raise TransientError(f"{storage} cannot be written to ({error.strerror or error}). {hint}") from None
            now = self._find()
            if (now.run, now.finished) != (match.run, match.finished):
                raise _StaleMatchError
            yield match.run or create_run(experiment, match.identity, match.start, **info)


def admitted(experiment: Experiment, find: Callable[[], Match], carry_out: Callable[[Admission], T]) -> T:
    """Carry a submit out, and anew if another has made or finished the run before its turn."""
    while True:
        with suppress(_StaleMatchError):
            return carry_out(Admission(experiment, find))


def apply_retention(run: RunFolder, experiment: Experiment) -> None:
    """A `checkpoint.keep` that was lowered must make room at once, also in a sweep's trials that have ended."""
    if not experiment.sweep or all(one.path[0] != "checkpoint" for one in space_of(experiment).parameters):
        for folder in (run, *run.trials()):
            folder.checkpoints.prune_if_whole(experiment.checkpoint.keep, experiment.train.steps_undone_by_a_spike)


def _make_room(run: RunFolder, experiment: Experiment) -> None:
    """On a disk that is too full even for a lease."""
    for folder in (run, *run.trials()):
        if not folder.lease.holder():
            folder.discard_unfinished_checkpoints()
    apply_retention(run, experiment)
