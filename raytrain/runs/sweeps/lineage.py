"""A population's members taking over one another's checkpoints.

A member's `point` is where its lineage began, and its `phases` what has changed since, so that its own experiment file
gives its result. Each comparison is noted in the sweep's folder before it is carried out, and can then be repeated.
"""

import shutil
from typing import Any, TypedDict

from raytrain.config.rules.learning import may_change_in_mid_run
from raytrain.config.sweep.space import Point, Space
from raytrain.core.errors import RaytrainError
from raytrain.core.secrets import masked
from raytrain.runs.checkpoints import CheckpointFolder
from raytrain.runs.record import read_record
from raytrain.runs.sweeps.state import SweepState


class Exploit(TypedDict):
    trial: int
    donor: int
    point: Point
    """With which it goes on."""


class Lineage:
    def __init__(self, state: SweepState, space: Space) -> None:
        self._state, self._sweep, self._space = state, state.sweep, space
        noted = self._sweep.info().get("population", {})
        self.step: int = noted.get("step", 0)
        """That of the last comparison."""
        self.advance(self.step, noted.get("pending", []))

    def saved_step(self, number: int) -> int:
        return max(self._sweep.trial(number).checkpoints.steps(), default=0)

    def value_at(self, number: int, step: int) -> float | None:
        """None for one that has begun beyond that step."""
        lines = read_record(self._sweep.trial(number).record_file, after=step - 1)
        found = (line.get(self._state.metric) for line in lines if self.saved_step(number) == line["step"] == step)
        return next((value for value in found if value is not None), None)

    def point(self, number: int) -> Point:
        own = self._sweep.trial(number).info()["trial"]
        return own.get("present_point", own["point"])

    def advance(self, step: int, exploits: list[Exploit]) -> None:
        self._sweep.update(population={"step": step, "pending": exploits})
        for exploit in exploits:
            self._carry_out(step, exploit)
        self._sweep.update(population={"step": step, "pending": []})
        self.step = step

    def _carry_out(self, step: int, exploit: Exploit) -> None:
        run, donor, point = self._sweep.trial(exploit["trial"]), self._sweep.trial(exploit["donor"]), exploit["point"]
        if damage := (source := donor.checkpoints.at(step)).damage():
            raise RaytrainError(f"{source.location} is damaged ({damage}), and {run} is to go on from it. Restore it.")
        for own in run.checkpoints.steps():
            run.checkpoints.at(own).remove()
        _copy(source, run.checkpoints.at(step))
        info, theirs, values = donor.info(), donor.info()["trial"], self._space.values_at(point)
        changes = {key: place for key, place in point.items() if may_change_in_mid_run(key)}
        trial: dict[str, Any] = {
            "point": point | {key: theirs["point"][key] for key in changes},
            "present_point": point,
            "parameters": masked(values),
            "phases": [*theirs.get("phases", []), {"after": step, "point": changes}],
            "lineage": [*theirs.get("lineage", []), {"trial": exploit["donor"], "step": step}],
        }
        inherited = {key: info[key] for key in ("identity", "defaults", "start")} | {
            "rollbacks": info.get("rollbacks", [])
        }
        run.update(trial=run.info()["trial"] | trial, best_checkpoint=step, **inherited)
        self._state.read_again(exploit["trial"])


def _copy(source: CheckpointFolder, target: CheckpointFolder) -> None:
    """The manifest last, since that makes it count."""
    for name in [*source.manifest()["files"], "manifest.json"]:
        with (source.location / name).open_reader() as reader, (target.location / name).open_writer() as writer:
            shutil.copyfileobj(reader, writer, 16 << 20)
