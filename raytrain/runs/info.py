"""The schema of `run.json`. Keys that are not named here pass as they are."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain.config.defaults import FORMER_DEFAULTS, Defaults
from raytrain.config.tree import dotted
from raytrain.runs.documents import DamagedError, read_document
from raytrain.storage.location import Location

_Number = Annotated[int, Field(ge=0, le=10**15)]
_Seconds = Annotated[float, Field(ge=-1, le=1e12)]


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Circumstances(_Shape):
    workers: _Number
    parallel: dict[str, Any]
    performance: dict[str, Any]


class _SlowWorker(_Shape):
    rank: _Number
    node: str
    share: float


class _Rollback(_Shape):
    spike_step: _Number
    loss: float | None
    step: _Number
    skipped_batches: _Number


class _Attempt(_Shape):
    started: str
    from_step: _Number | None
    choices: dict[str, Any]
    circumstances: _Circumstances
    ended: str | None
    failed: bool
    rank: _Number | None
    time_s: dict[str, _Seconds] = {}
    slow_worker: _SlowWorker | None = None


class _Start(_Shape):
    run: str
    step: _Number
    weights_only: bool


class _Goal(_Shape):
    metric: str
    mode: Literal["min", "max"]
    trials: int


class _Trial(_Shape):
    number: _Number
    parameters: dict[str, Any]


class _Checksum(_Shape):
    bytes: _Number
    sha256: str


class _Info(_Shape):
    id: str
    status: Literal["running", "finished", "failed", "stopped", "invalid"]
    created: str
    identity: dict[str, Any]
    defaults: dict[str, Any] = {}
    code: dict[str, str]
    attempts: list[_Attempt]
    versions: dict[str, str] = {}
    start: _Start | None = None
    rollbacks: list[_Rollback] = []
    max_steps: _Number | None = None
    checkpoint: _Number | None = None
    best_checkpoint: _Number | None = None
    files: dict[Annotated[str, Field(pattern=r"^(tokenizer/)?\w[\w. -]*$")], _Checksum] | None = None
    mlflow_run_id: str | None = None
    error: str | None = None
    sweep: _Goal | None = None
    trial: _Trial | None = None
    best: _Number = 0
    seconds: _Seconds = 0


def stored_defaults(info: dict[str, Any]) -> Defaults:
    """The values of the keys that the run's file left out."""
    return info.get("defaults", FORMER_DEFAULTS)


def read_info(file: Location) -> dict[str, Any]:
    info = read_document(file)
    try:
        _Info.model_validate(info)
    except ValidationError as error:
        raise DamagedError(file, f"has no valid `{dotted(error.errors()[0]['loc'])}`") from None
    return info
