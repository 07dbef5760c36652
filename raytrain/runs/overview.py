"""The data of `raytrain runs` and `raytrain status`, from the run's folder alone."""

from dataclasses import asdict, dataclass
from typing import Any

from raytrain.core.errors import InputError
from raytrain.runs.damage import visible_damage
from raytrain.runs.folder import KILLED, Attempt, Result, Rollback, RunFolder
from raytrain.runs.record import latest_values, outline_of


@dataclass(frozen=True)
class RunRow:
    run: str
    path: str
    status: str
    """`unreadable` if its files are damaged, or from a later raytrain."""
    step: int = 0
    max_steps: int | None = None
    metrics: dict[str, float | None] | None = None
    created: str = ""
    error: str | None = None
    trials: int | None = None
    """A sweep's. Its step and losses are those of the best."""


def row_of(run: RunFolder) -> RunRow:
    try:
        info, status = run.info(), run.status()
        shown = run.trial(info["best"]) if "best" in info else run
        latest = latest_values(shown.record_file, "step", "train/loss", "val/loss")
        max_steps, trials = shown.info().get("max_steps"), len(run.trials()) if run.is_sweep() else None
    except (InputError, OSError) as error:
        return RunRow(str(run), str(run.location), "unreadable", error=str(error))
    step = latest.pop("step", None) or 0
    return RunRow(str(run), str(run.location), status, step, max_steps, latest, info["created"], trials=trials)


@dataclass(frozen=True)
class Failure:
    message: str
    rank: int | None
    attempt: int


@dataclass(frozen=True)
class Details:
    result: Result
    max_steps: int | None
    writer: str | None
    checkpoints: list[int]
    best_checkpoint: int | None
    start: dict[str, Any] | None
    attempts: list[Attempt]
    losses: list[tuple[int, float]]
    damage: list[str]
    rollbacks: list[Rollback]

    @property
    def failures(self) -> list[Failure]:
        numbered = enumerate(self.attempts, start=1)
        return [Failure(one["ended"] or "", one["rank"], number) for number, one in numbered if one["failed"]]

    @property
    def restarts(self) -> int:
        return max(len(self.attempts) - 1, 0)

    @property
    def slow_worker(self) -> dict[str, Any] | None:
        return self.attempts[-1].get("slow_worker") if self.attempts else None

    def document(self) -> dict[str, Any]:
        told = {
            name: getattr(self, name)
            for name in (
                "max_steps",
                "checkpoints",
                "best_checkpoint",
                "start",
                "restarts",
                "damage",
                "rollbacks",
                "slow_worker",
            )
        }
        return asdict(self.result) | told | {"failures": [asdict(failure) for failure in self.failures]}


def details_of(run: RunFolder) -> Details:
    lines = outline_of(run.record_file)
    result, info, holder = run.result(lines), run.info(), run.lease.holder()
    attempts = info["attempts"]
    if attempts and (info["status"], result.status) == ("running", "failed"):
        attempts[-1] |= {"ended": KILLED, "failed": True}
    return Details(
        result=result,
        max_steps=info.get("max_steps"),
        writer=str(holder) if holder else None,
        checkpoints=run.checkpoints.steps(),
        best_checkpoint=run.best_checkpoint(),
        damage=visible_damage(run),
        rollbacks=info.get("rollbacks", []),
        start=info.get("start"),
        attempts=attempts,
        losses=[(line["step"], line["train/loss"]) for line in lines if line.get("train/loss") is not None],
    )
