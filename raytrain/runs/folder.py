"""The files of one run: `<storage>/<name>/<number>/`."""

import re
import threading
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from operator import truediv
from typing import Any, Literal, NotRequired, Self, TypedDict

from raytrain.config import yaml12
from raytrain.core.text import counted
from raytrain.runs.checkpoints import Checkpoints
from raytrain.runs.documents import DamagedError, encode
from raytrain.runs.info import read_info
from raytrain.runs.lease import Lease
from raytrain.runs.record import Line, latest_values, outline_of
from raytrain.storage.checksums import checksum_of
from raytrain.storage.location import Location

Status = Literal["pending", "running", "finished", "failed", "stopped", "invalid"]
"""Only a job on a cluster can be pending, and only a sweep's trial invalid."""
KILLED = "Its process ended without a word: it was killed, or its machine was lost."
TRIALS = "trials"
PURPOSES = ("startup", "compile", "compute", "data", "evaluation", "checkpoints")
_SEAL = "# Delete this line if you edit the file. SHA-256 of the rest: "
_UPDATING = threading.RLock()


class Attempt(TypedDict):
    """One start of the workers."""

    started: str
    from_step: int | None
    """None until they are ready."""
    choices: dict[str, Any]
    circumstances: dict[str, Any]
    ended: str | None
    """Why, in words."""
    failed: bool
    rank: int | None
    """Where the failure began."""
    gathers_outputs: NotRequired[bool]
    """Whether the loss compares samples, and so was given whole global batches."""
    time_s: NotRequired[dict[str, float]]
    """By purpose, up to its last checkpoint."""
    slow_worker: NotRequired[dict[str, Any] | None]
    """The `rank` and the `node` that the others last had to wait for, and the `share` of the time that this cost."""


class Rollback(TypedDict):
    spike_step: int
    loss: float | None
    step: int
    """The first that takes other samples than it did."""
    skipped_batches: int


def rollback_text(one: Rollback) -> str:
    loss = "is not finite" if one["loss"] is None else f"spiked to {one['loss']:.4g}"
    skipped = counted(one["skipped_batches"], "batch", "batches")
    return f"The loss {loss} at step {one['spike_step']:,}. Rolled back, skipping {skipped} at step {one['step']:,}."


def slow_worker_text(slow: dict[str, Any]) -> str:
    return f"rank {slow['rank']} on {slow['node']} keeps the other workers waiting for {slow['share']:.0%} of the time"


@dataclass(frozen=True)
class Result:
    """Where a run stands."""

    run: str
    path: str
    status: Status
    step: int
    metrics: dict[str, float | None]
    """The latest value of each."""
    mlflow_run_id: str | None
    mean_step_time_s: float | None
    """Without the first step, which warms up and compiles."""
    sample: str | None = None
    """What the model wrote, if the experiment has a `sample` section."""
    time_s: dict[str, float] = field(default_factory=dict, kw_only=True)
    """Seconds by purpose, over all starts of the workers."""


@dataclass(frozen=True)
class RunFolder:
    storage: Location
    name: str
    number: int | str
    """A trial's is `<sweep's number>/trials/<own number>`, and a folder that has been moved may be called anything."""

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"

    @property
    def location(self) -> Location:
        return reduce(truediv, str(self.number).split("/"), self.storage / self.name)

    @property
    def experiment_file(self) -> Location:
        return self.location / "experiment.yaml"

    @property
    def info_file(self) -> Location:
        return self.location / "run.json"

    @property
    def record_file(self) -> Location:
        return self.location / "metrics.jsonl"

    @property
    def model_file(self) -> Location:
        return self.location / "model.json"

    @property
    def tokenizer(self) -> Location:
        return self.location / "tokenizer"

    @property
    def stop_file(self) -> Location:
        """While it exists, the run's writer is asked to stop."""
        return self.location / "stop"

    @property
    def lease(self) -> Lease:
        return Lease(self.location / "claim.json")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.location / "checkpoints")

    @property
    def best_file(self) -> Location:
        return self.location / "best.yaml"

    @property
    def plots(self) -> Location:
        return self.location / "plots"

    @property
    def sweep(self) -> Self | None:
        """That of which this is a trial."""
        number, is_a_trial, _ = str(self.number).rpartition(f"/{TRIALS}/")
        return replace(self, number=int(number) if number.isdecimal() else number) if is_a_trial else None

    def trial(self, number: int | str) -> Self:
        return replace(self, number=f"{self.number}/{TRIALS}/{number}")

    def trials(self) -> list[Self]:
        return [run for run in map(self.trial, numbers_in(self.location / TRIALS)) if run.exists()]

    def is_sweep(self) -> bool:
        return "sweep" in self.info()

    def log(self, rank: int) -> Location:
        return self.location / "logs" / f"rank-{rank}.log"

    def compile_log(self, rank: int) -> Location:
        return self.location / "logs" / f"compile-rank-{rank}.log"

    @property
    def profiles(self) -> Location:
        return self.location / "profile"

    def profile_file(self, rank: int, steps: range, ending: str) -> Location:
        return self.profiles / f"steps-{steps[0]}-{steps[-1]}-rank-{rank}.{ending}"

    @property
    def tables(self) -> Location:
        return self.location / "tables"

    def table_file(self, name: str, step: int) -> Location:
        return self.tables / f"{name}-step-{step}.json"

    def file(self, path: str) -> Location:
        return reduce(truediv, path.split("/"), self.location)

    def exists(self) -> bool:
        """Also if it has lost its `run.json`."""
        files = (self.info_file, self.model_file, self.record_file, self.checkpoints.location, self.location / TRIALS)
        return any(file.exists() for file in files)

    def write_experiment(self, settings: dict[str, Any]) -> None:
        """With a checksum, since YAML that has been cut short is still YAML, and the defaults would fill it up."""
        text = yaml12.dump(settings)
        self.experiment_file.write(f"{_SEAL}{checksum_of(text.encode())['sha256']}\n{text}".encode())

    def experiment_text(self) -> str:
        try:
            text = self.experiment_file.read().decode("utf-8-sig").replace("\r\n", "\n")
        except FileNotFoundError:
            raise DamagedError(self.experiment_file, "is missing") from None
        except UnicodeError:
            raise DamagedError(self.experiment_file, "is not UTF-8 text") from None
        first, _, rest = text.partition("\n")
        if not rest.strip():
            raise DamagedError(self.experiment_file, "is cut short")
        if first.startswith(_SEAL) and first != _SEAL + checksum_of(rest.encode())["sha256"]:
            raise DamagedError(self.experiment_file, "fails the checksum in its first line")
        return rest if first.startswith(_SEAL) else text

    def info(self) -> dict[str, Any]:
        return read_info(self.info_file)

    def info_damage(self) -> DamagedError | None:
        try:
            self.info()
        except DamagedError as error:
            return error
        return None

    def update(self, **changes: Any) -> None:
        with _UPDATING:
            self.info_file.write(encode(self.info() | changes))

    def update_attempt(self, **changes: Any) -> None:
        with _UPDATING:
            if attempts := self.info()["attempts"]:
                self.update(attempts=[*attempts[:-1], attempts[-1] | changes])

    def last_attempt(self) -> Attempt | None:
        return next(reversed(self.info()["attempts"]), None)

    def reason(self) -> str | None:
        """Why it has last ended, in words."""
        attempt = self.last_attempt()
        return attempt["ended"] if attempt else self.info().get("error")

    def status(self) -> Status:
        """A run that says it is running, and has no writer, has failed."""
        had_writer = self.lease.holder() is not None  # on both sides, since a writer may come or go in between
        status: Status = self.info()["status"]
        return "failed" if status == "running" and not had_writer and not self.lease.holder() else status

    def expected_checkpoints(self) -> list[int]:
        """The committed ones, and the latest that was: its loss must not pass for a run that never had one."""
        return sorted({*self.checkpoints.steps(), self.info().get("checkpoint") or 0} - {0})

    def best_checkpoint(self) -> int | None:
        """As it was last noted, so that damage to it does not make the runner-up the best."""
        return self.info().get("best_checkpoint") or self.checkpoints.best()

    def discard_unfinished_checkpoints(self) -> list[int]:
        """Gives those that were being written. The others were being removed."""
        latest = self.info().get("checkpoint") or 0
        steps = [step for step in self.checkpoints.unfinished() if step != latest]  # that one is damaged
        for step in steps:
            self.checkpoints.at(step).remove()
        return [step for step in steps if step > latest]

    def record_fault(self) -> str | None:
        """A checkpoint is committed only once the record holds its step."""
        saved = self.info().get("checkpoint") or 0
        last = latest_values(self.record_file, "step").get("step") or 0
        return f"{self.record_file.name} has lost steps {last + 1:,} to {saved:,}" if last < saved else None

    def result(self, lines: list[Line] | None = None) -> Result:
        lines = outline_of(self.record_file) if lines is None else lines
        latest = {name: value for line in lines for name, value in line.items()}
        step, info = latest.pop("step", 0), self.info()
        spent = [attempt.get("time_s", {}) for attempt in info["attempts"]]
        return Result(
            str(self),
            str(self.location),
            self.status(),
            step,
            latest,
            info.get("mlflow_run_id"),
            _mean_step_time(lines),
            time_s={name: sum(one.get(name, 0) for one in spent) for name in PURPOSES if any(spent)},
        )


def numbers_in(folder: Location) -> list[int]:
    return sorted(int(child.name) for child in folder.children() if re.fullmatch(r"0|[1-9][0-9]*", child.name))


def _mean_step_time(lines: list[Line]) -> float | None:
    timed = [line for line in lines if line.get("perf/step_time_s")]
    total = sum(line["perf/step_time_s"] * (line["step"] - before["step"]) for before, line in pairwise(timed))
    return total / max(timed[-1]["step"] - timed[0]["step"], 1) if timed[1:] else None
