"""The driver's side of a run: it alone writes the record, commits checkpoints and talks to trackers."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from raytrain.config import yaml12
from raytrain.config.plan import Plan
from raytrain.core.errors import Mishap
from raytrain.core.events import CheckpointWritten, Converged, Event, Metrics, Profiled, Started, TimeSpent
from raytrain.core.storage import Location
from raytrain.runs.catalog import provenance
from raytrain.runs.claim import ClaimError, Tenure
from raytrain.runs.documents import encode, now
from raytrain.runs.folder import KILLED, Attempt, RunFolder, Status
from raytrain.runs.record import RecordWriter
from raytrain.runs.start import pinned
from raytrain.runs.trackers import trackers_for
from raytrain.runs.trackers.mirror import Mirrors

Warn = Callable[[str], None]


class Recorder:
    def __init__(self, plan: Plan, run: RunFolder, tenure: Tenure, warn: Warn, since: float) -> None:
        self._experiment, self._run, self._tenure = plan.experiment, run, tenure
        self._warn: Warn = lambda text: warn(plan.experiment.redact(text))
        self._mirrors = Mirrors(run, trackers_for(plan.experiment.tracking, run), self._warn)
        self._plan, self._is_attempting = plan, False
        self._record: RecordWriter | None = None
        self._val_losses: dict[int, float | None] = {}
        self._saved_step, self._converged_at = 0, -1
        self._idle_since, self._startup_s = since, 0.0

    @property
    def is_finished(self) -> bool:
        return self._saved_step in (self._plan.steps, self._converged_at)

    @property
    def why_finished(self) -> str:
        return "Its val/loss no longer fell." if self._converged_at > 0 else "It took the last step."

    def begin_attempt(self, plan: Plan) -> None:
        self._tenure.confirm()
        for step in self._discard_unfinished():
            self._warn(f"The checkpoint of step {step:,} was cut short, and is not used.")
        self._add_attempt(plan)
        self._mirrors.start()

    def end_attempt(self, cause: str | Exception) -> None:
        failed, rank = isinstance(cause, Exception), getattr(cause, "rank", None)
        if not self._is_attempting:  # as while waiting for room
            self._add_attempt(self._plan)
        self._is_attempting, self._idle_since = False, time.monotonic()
        self._run.update_attempt(ended=self._experiment.redact(str(cause)), failed=failed, rank=rank)

    def handle(self, event: Event) -> None:
        match event:
            case Started(step):
                self._tenure.confirm()
                self._close_record()
                self._record = RecordWriter(self._run.record_file, last_step=step)
                self._startup_s = time.monotonic() - self._idle_since
                self._run.update_attempt(from_step=step, time_s={"startup": self._startup_s})
                self._settle_at(step)
            case Metrics(step, values):
                assert self._record
                if line := self._record.add(step, values):
                    self._mirrors.add(line)
                    self._val_losses |= {step: line["val/loss"]} if "val/loss" in line else {}
            case TimeSpent(seconds):
                self._run.update_attempt(time_s={"startup": self._startup_s, **seconds})
            case Profiled(rank, steps):
                self._run.profile_file(rank, steps, "txt").write("\n".join([*event.table(), ""]).encode())
            case Converged(step):
                self._converged_at = step
            case CheckpointWritten(step, files, state):
                assert self._record
                self._tenure.confirm()
                self._record.sync()
                self._run.checkpoints.at(step).commit(files, state, self._val_losses.get(step))
                self._settle_at(step)
                self._run.checkpoints.prune(self._experiment.checkpoint.keep)

    def finish(self, status: Status, cause: str | Exception) -> None:
        try:
            self._tenure.confirm()
            # After a failure the disk may be full. This makes room for saying so.
            with suppress(OSError):
                self._discard_unfinished()
            with suppress(OSError) if status == "failed" else nullcontext():
                self._close_record()
                self.end_attempt(cause)
                self._run.update(status=status)
        except ClaimError:
            self._mirrors.abandon()
            raise
        finally:
            self._mirrors.finish(status)

    def _add_attempt(self, plan: Plan) -> None:
        self._plan, self._is_attempting = plan, True
        attempt = Attempt(
            started=now(),
            from_step=None,
            choices=plan.choices(),
            circumstances=plan.circumstances,
            ended=None,
            failed=False,
            rank=None,
        )
        self._run.update(attempts=[*self._run.info()["attempts"], attempt])

    def _settle_at(self, step: int) -> None:
        """The record up to this step will not change again."""
        self._saved_step = step
        if self._run.checkpoints.at(step).is_committed:
            self._run.update(checkpoint=step)
        self._mirrors.settle_at(step)

    def _discard_unfinished(self) -> list[int]:
        """Gives those that were being written. The others were being removed."""
        latest = self._run.info().get("checkpoint") or 0
        steps = [step for step in self._run.checkpoints.unfinished() if step != latest]  # that one is damaged
        for step in steps:
            self._run.checkpoints.at(step).remove()
        return [step for step in steps if step > latest]

    def _close_record(self) -> None:
        record, self._record = self._record, None
        if record:
            record.close()


@contextmanager
def recording(plan: Plan, run: RunFolder, warn: Warn, since: float | None = None) -> Iterator[Recorder]:
    """Claim the run for the length of the block, and give it the status that the block's end calls for.

    `since` is the time on the monotonic clock from which the start-up counts.
    """
    experiment, since = plan.experiment, since or time.monotonic()
    with run.claim.held(str(run)) as tenure:
        if run.last_attempt():
            note_hard_kill(run)
        run.stop_file.remove()
        run.experiment_file.write(yaml12.dump(pinned(experiment, plan.start).public()).encode())
        _keep_what_the_weights_need(plan, run)
        run.update(status="running", max_steps=plan.steps, **provenance(experiment))
        recorder = Recorder(plan, run, tenure, warn, since)
        try:
            yield recorder
        except Exception as error:
            explained = _explained(error, run)
            recorder.finish("failed", explained)
            if explained is error:
                raise
            raise explained from None
        except BaseException as stop:
            recorder.finish("stopped", getattr(stop, "reason", None) or "It was told to stop.")
            raise
        else:
            recorder.finish("finished", recorder.why_finished)
        finally:
            with suppress(OSError):
                run.stop_file.remove()


def note_hard_kill(run: RunFolder) -> None:
    """Write down what an earlier writer could not. The caller holds the claim."""
    if run.info()["status"] == "running":
        run.update_attempt(ended=KILLED, failed=True)
        run.update(status="failed")


def _keep_what_the_weights_need(plan: Plan, run: RunFolder) -> None:
    run.model_file.write(encode(plan.description))
    for file in Location(plan.data.tokenizer).children() if plan.data.tokenizer else ():
        (run.tokenizer / file.name).write(file.read())


def _explained(error: Exception, run: RunFolder) -> Exception:
    if not isinstance(error, OSError):
        return error
    mend = "Make room, or lower checkpoint.keep," if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that,"
    return Mishap(f"The files of {run} cannot be written: {error}. {mend} and submit the same file to resume.")
