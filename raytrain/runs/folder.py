"""The files of one run: `<storage>/<name>/<number>/`."""

import threading
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from raytrain.core.storage import Location
from raytrain.runs.checkpoints import Checkpoints
from raytrain.runs.documents import encode, read_document
from raytrain.runs.record import Line, read_record

Status = Literal["running", "finished", "failed", "stopped"]
_UPDATING = threading.Lock()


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


@dataclass(frozen=True)
class RunFolder:
    storage: Location
    name: str
    number: int

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"

    @property
    def location(self) -> Location:
        return self.storage / self.name / str(self.number)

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
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.location / "checkpoints")

    def log(self, rank: int) -> Location:
        return self.location / "logs" / f"rank-{rank}.log"

    def info(self) -> dict[str, Any]:
        return read_document(self.info_file)

    def update(self, **changes: Any) -> None:
        with _UPDATING:
            self.info_file.write(encode(self.info() | changes))

    def result(self) -> Result:
        info = self.info()
        lines = read_record(self.record_file)
        latest = {name: value for line in lines for name, value in line.items()}
        step = latest.pop("step", 0)
        mlflow_run_id = info.get("mlflow_run_id")
        return Result(
            str(self), str(self.location), info["status"], step, latest, mlflow_run_id, _mean_step_time(lines)
        )


def _mean_step_time(lines: list[Line]) -> float | None:
    timed = [line for line in lines if "perf/step_time_s" in line]
    total = sum(line["perf/step_time_s"] * (line["step"] - before["step"]) for before, line in pairwise(timed))
    return total / (timed[-1]["step"] - timed[0]["step"]) if timed[1:] else None
