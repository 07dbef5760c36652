"""The driver's side of a run: it alone writes the record, commits checkpoints and talks to trackers."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from raytrain.config import yaml12
from raytrain.config.plan import Plan
from raytrain.core.events import CheckpointWritten, Event, Metrics, Started
from raytrain.runs.catalog import now, provenance
from raytrain.runs.claim import claim
from raytrain.runs.folder import RunFolder, Status
from raytrain.runs.record import Line, RecordWriter
from raytrain.runs.trackers import trackers_for
from raytrain.runs.trackers.mirror import Mirror


class Recorder:
    def __init__(self, plan: Plan, run: RunFolder, mirrors: list[Mirror]) -> None:
        self._plan, self._run, self._mirrors = plan, run, mirrors
        self._record: RecordWriter | None = None
        self._last: Line = {}

    def handle(self, event: Event) -> None:
        match event:
            case Started(step):
                self.close()
                self._record = RecordWriter(self._run.record_file, last_step=step)
                attempt = {"started": now(), "from_step": step, "choices": self._plan.choices()}
                self._run.update(attempts=[*self._run.info()["attempts"], attempt])
                self._last = {
                    name: value for line in self._record.kept if line["step"] == step for name, value in line.items()
                }
                self._mirror(self._record.kept)
            case Metrics(step, values):
                assert self._record
                # Callbacks may log again at a step that has its line: as training ends, or as it resumes.
                held = self._last if self._last.get("step") == step else {}
                if new := {name: value for name, value in values.items() if name not in held}:
                    line = self._record.add(step, new)
                    self._last = held | line
                    self._mirror([line])
            case CheckpointWritten(step, state):
                assert self._record and self._last["step"] == step
                self._record.sync()
                self._run.checkpoints.commit(step, state, self._last.get("val/loss"))
                self._run.checkpoints.prune(self._plan.experiment.checkpoint.keep)

    def close(self) -> None:
        if self._record:
            self._record.close()
            self._record = None

    def _mirror(self, lines: list[Line]) -> None:
        for mirror in self._mirrors:
            mirror.add(lines)


@contextmanager
def recording(plan: Plan, run: RunFolder, warn: Callable[[str], None]) -> Iterator[Recorder]:
    """Claim the run for the length of the block, and give it the status that the block's end calls for."""
    experiment = plan.experiment
    with claim(run):
        run.checkpoints.discard_unfinished()
        run.experiment_file.write(yaml12.dump(experiment.public()).encode())
        run.update(status="running", error=None, **provenance(experiment))
        mirrors = [Mirror(tracker, lambda text: warn(experiment.redact(text))) for tracker in trackers_for(plan, run)]
        status: Status = "stopped"
        try:
            with closing(Recorder(plan, run, mirrors)) as recorder:
                yield recorder
            status = "finished"
        except Exception as error:
            status = "failed"
            run.update(error=experiment.redact(str(error)))
            raise
        finally:
            run.update(status=status)
            for mirror in mirrors:
                mirror.finish(status)
