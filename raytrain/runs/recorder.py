"""The driver's side of a run: it alone writes the record, commits checkpoints and talks to trackers."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from raytrain.config.plan import Plan
from raytrain.core.events import (
    CheckpointWritten,
    Converged,
    Event,
    Metrics,
    Placed,
    Profiled,
    Spiked,
    Started,
    Straggling,
    Table,
    TimeSpent,
    WholeBatch,
)
from raytrain.core.secrets import redact, redacted
from raytrain.runs.catalog import provenance
from raytrain.runs.documents import encode, now
from raytrain.runs.folder import KILLED, Attempt, Rollback, RunFolder, Status
from raytrain.runs.heartbeat import LeaseError
from raytrain.runs.lease import HeldLease
from raytrain.runs.record import RecordWriter
from raytrain.runs.rollback import roll_back
from raytrain.runs.start import pinned
from raytrain.runs.trackers import trackers_for
from raytrain.runs.trackers.mirror import Mirrors
from raytrain.runs.writing import writing
from raytrain.storage.checksums import Checksum, checksum_of, damage_to
from raytrain.storage.location import Location

Warn = Callable[[str], None]


class Recorder:
    def __init__(self, plan: Plan, run: RunFolder, held_lease: HeldLease, warn: Warn, since: float) -> None:
        self._experiment, self._run, self._held_lease = plan.experiment, run, held_lease
        self._warn = warn
        self._mirrors = Mirrors(run, trackers_for(plan.experiment.tracking, run), self._warn)
        self._plan, self._is_attempting = plan, False
        self._record: RecordWriter | None = None
        self._measured: dict[int, dict[str, float | None]] = {}
        self._saved_step, self._converged_at = 0, -1
        self._nodes: tuple[str, ...] = ()
        self.rollback: Rollback | None = None
        """What has ended this attempt."""
        self._idle_since, self._startup_s = since, 0.0

    @property
    def is_finished(self) -> bool:
        return self._saved_step in (self._plan.steps, self._converged_at)

    def begin_attempt(self, plan: Plan) -> None:
        self._held_lease.confirm()
        for step in self._run.discard_unfinished_checkpoints():
            self._warn(f"The checkpoint of step {step:,} was cut short, and is not used.")
        self.rollback = None
        self._add_attempt(plan)
        self._mirrors.start()

    def end_attempt(self, cause: str | Exception) -> None:
        failed, rank = isinstance(cause, Exception), getattr(cause, "rank", None)
        if not self._is_attempting:  # as while waiting for room
            self._add_attempt(self._plan)
        self._is_attempting, self._idle_since = False, time.monotonic()
        self._run.update_attempt(ended=redact(str(cause)), failed=failed, rank=rank)

    def handle(self, event: Event) -> None:
        self._held_lease.confirm_if_in_doubt()
        match event:
            case Started(step):
                self._held_lease.confirm()
                self._close_record()
                # The workers have checked the newest, and a `keep` that was lowered must make room for the next.
                self._prune()
                if fault := self._run.record_fault():
                    self._warn(f"{self._run} is damaged ({fault}). Training goes on from step {step:,}.")
                self._record = RecordWriter(self._run.record_file, last_step=step)
                self._startup_s = time.monotonic() - self._idle_since
                self._run.update_attempt(from_step=step, time_s={"startup": self._startup_s})
                self._settle_at(step)
            case Metrics(step, values):
                assert self._record
                if line := self._record.add(step, values):
                    self._mirrors.add(line)
                    if "val/loss" in line:
                        self._measured[step] = {name: value for name, value in line.items() if name.startswith("val/")}
            case Table(step, name, columns, rows):
                self._run.table_file(name, step).write(encode(redacted({"columns": columns, "data": rows})))
            case WholeBatch(size, gathers_outputs):
                choices = self._plan.choices() | {"parallel.micro_batch_size": size}
                self._run.update_attempt(choices=choices, gathers_outputs=gathers_outputs)
            case TimeSpent(seconds):
                self._run.update_attempt(time_s={"startup": self._startup_s, **seconds})
            case Profiled(rank, steps):
                self._run.profile_file(rank, steps, "txt").write("\n".join([*event.table(), ""]).encode())
            case Placed(nodes):
                self._nodes = nodes
            case Straggling(rank, host, share):
                node = f"{host} (Ray node {self._nodes[rank][:8]})" if rank is not None and self._nodes else host
                self._run.update_attempt(
                    slow_worker=None if rank is None else {"rank": rank, "node": node, "share": share}
                )
            case Spiked(step, loss):
                self._held_lease.confirm()
                self.rollback = roll_back(self._run, step, loss, self._plan)
            case Converged(step):
                self._converged_at = step
            case CheckpointWritten(step, files, state):
                assert self._record
                self._held_lease.confirm()
                self._record.sync()
                self._run.checkpoints.at(step).commit(files, state, self._measured.get(step), self._experiment.monitor)
                self._settle_at(step)
                self._prune()

    def finish(self, status: Status, cause: str | Exception | None) -> None:
        converged = f"Its {self._experiment.monitor.metric} no longer improved."
        cause = cause or (converged if self._converged_at > 0 else "It took the last step.")
        try:
            self._held_lease.confirm()
            # After a failure the disk may be full. This makes room for saying so.
            with suppress(OSError):
                self._run.discard_unfinished_checkpoints()
            with suppress(OSError) if status == "failed" else nullcontext():
                self._close_record()
                self.end_attempt(cause)
                self._run.update(status=status)
        except LeaseError:
            self._mirrors.abandon()
            if self._record:
                self._record.abandon()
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

    def _prune(self) -> None:
        self._run.checkpoints.prune(self._experiment.checkpoint.keep, self._experiment.train.steps_undone_by_a_spike)

    def _settle_at(self, step: int) -> None:
        """The record up to this step will not change again."""
        self._saved_step = step
        if self._run.checkpoints.at(step).is_committed:
            self._run.update(checkpoint=step, best_checkpoint=self._run.checkpoints.best())
        self._mirrors.settle_at(step)

    def _close_record(self) -> None:
        record, self._record = self._record, None
        if record:
            record.close()


def recording(plan: Plan, run: RunFolder, warn: Warn, since: float | None = None) -> AbstractContextManager[Recorder]:
    """Be the run's writer. `since` is the time on the monotonic clock from which the start-up counts."""
    experiment, began = plan.experiment, since or time.monotonic()

    def begin(held_lease: HeldLease) -> Recorder:
        if run.last_attempt():
            note_hard_kill(run)
        run.write_experiment(pinned(experiment, plan.start).public())
        files = _keep_what_the_weights_need(plan, run)
        facts = {"max_steps": plan.steps, "files": files, "validation_content": plan.data.val_fingerprint}
        run.update(status="running", **facts, **provenance(experiment))
        return Recorder(plan, run, held_lease, warn, began)

    return writing(run, begin, experiment.checkpoint.keep)


def note_hard_kill(run: RunFolder) -> None:
    """Write down what an earlier writer could not. The caller holds the lease."""
    if run.info()["status"] == "running":
        run.update_attempt(ended=KILLED, failed=True)
        run.update(status="failed")


def _keep_what_the_weights_need(plan: Plan, run: RunFolder) -> dict[str, Checksum]:
    tokenizer = Location(plan.data.tokenizer).children() if plan.data.tokenizer else []
    contents = {run.model_file.name: encode(plan.description)}
    contents |= {f"{run.tokenizer.name}/{file.name}": file.read() for file in tokenizer if file.name[0] != "."}
    checksums = {name: checksum_of(content) for name, content in contents.items()}
    for name, content in contents.items():
        if damage_to(run.file(name), checksums[name]):
            run.file(name).write(content)
    return checksums
