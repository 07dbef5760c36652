"""A run's checkpoints. One counts only once it has its manifest, which is written last and vouches for the rest."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from raytrain.config.schema.evaluation import Monitor
from raytrain.runs.documents import DamagedError, encode, read_document
from raytrain.storage.checksums import Checksum, checksum_of, damage_to, visible_damage_to
from raytrain.storage.location import Location

_STATE = "state.json"
_BY_LOSS = Monitor("val/loss", "min")


@dataclass(frozen=True)
class CheckpointFolder:
    location: Location
    step: int

    @property
    def is_committed(self) -> bool:
        return self._manifest_file.exists()

    def commit(
        self,
        files: dict[str, Checksum],
        state: dict[str, Any],
        measured: Mapping[str, float | None] | None,
        monitor: Monitor = _BY_LOSS,
    ) -> None:
        """`files` hold the tensors, and `state` is all the rest. `measured` are the step's validation metrics."""
        content = encode(state)
        (self.location / _STATE).write(content)
        manifest = {
            "step": self.step,
            "measured": measured or {},
            "monitor": monitor,
            "files": files | {_STATE: checksum_of(content)},
        }
        self._manifest_file.write(encode(manifest | {"digest": _digest(manifest)}))

    def manifest(self) -> dict[str, Any]:
        manifest = read_document(self._manifest_file, step=int, files=dict, digest=str)
        if manifest["digest"] != _digest(manifest) or manifest["step"] != self.step:
            raise DamagedError(self._manifest_file, "fails its checksum")
        return manifest

    def state(self) -> dict[str, Any]:
        return read_document(self.location / _STATE, step=int, samples=int)

    def ranking(self) -> tuple[Mapping[str, float | None], Monitor]:
        """Its validation metrics, and the one that was monitored. Earlier releases stored the loss alone."""
        try:
            manifest = self.manifest()
        except DamagedError:
            return {}, _BY_LOSS
        measured = manifest.get("measured", {"val/loss": manifest.get("val_loss")})
        return measured, Monitor(*manifest.get("monitor", _BY_LOSS))

    def damage(self, share: int = 0, of: int = 1) -> str | None:
        """What is wrong with its files, or with one of so many shares of them."""
        try:
            files = sorted(self.manifest()["files"].items())[share::of]
        except DamagedError as error:
            return error.fault
        return next(filter(None, (damage_to(self.location / name, checksum) for name, checksum in files)), None)

    def visible_damage(self) -> str | None:
        """What shows without reading its files."""
        try:
            files = sorted(self.manifest()["files"].items())
        except DamagedError as error:
            return error.fault
        return next(filter(None, (visible_damage_to(self.location / name, known) for name, known in files)), None)

    def remove(self) -> None:
        self._manifest_file.remove()  # first, so that a half-removed checkpoint does not count
        self.location.remove()

    @property
    def _manifest_file(self) -> Location:
        return self.location / "manifest.json"


def _digest(manifest: dict[str, Any]) -> str:
    covered = {key: value for key, value in manifest.items() if key not in ("format", "digest")}
    return checksum_of(json.dumps(covered, sort_keys=True).encode())["sha256"]


@dataclass(frozen=True)
class Checkpoints:
    location: Location

    def at(self, step: int) -> CheckpointFolder:
        return CheckpointFolder(self.location / f"step-{step}", step)

    def steps(self) -> list[int]:
        return [step for step in self._begun() if self.at(step).is_committed]

    def best(self) -> int | None:
        """The step of the one that is best by what the newest measured one has monitored."""
        rankings = {step: ranking for step in self.steps() if (ranking := self.at(step).ranking())[0]}
        monitor = rankings[max(rankings)][1] if rankings else _BY_LOSS
        values = {step: measured.get(monitor.metric) for step, (measured, _) in rankings.items()}
        costs = {step: monitor.cost(value) for step, value in values.items() if value is not None}
        return min(costs, key=costs.__getitem__, default=None)

    def prune(self, keep: int, reach: int = 0) -> None:
        """The newest must be known to be whole. One that lies at least `reach` steps before it stays too."""
        for step in self._surplus(keep, reach):
            self.at(step).remove()

    def prune_if_whole(self, keep: int, reach: int = 0) -> None:
        if self._surplus(keep, reach) and not self.at(self.steps()[-1]).damage():
            self.prune(keep, reach)

    def advice_when_full(self, keep: int) -> str:
        """What makes room for another. For a store, each file passes through the temporary folder."""
        if not self.location.local:
            return f"Make room in {tempfile.gettempdir()}, or set TMPDIR to a larger disk,"
        return "Make room, or lower checkpoint.keep," if keep > 1 else "Make room,"

    def unfinished(self) -> list[int]:
        return [step for step in self._begun() if not self.at(step).is_committed]

    def _surplus(self, keep: int, reach: int) -> set[int]:
        steps = self.steps()
        older = {step for step, following in pairwise(steps) if following <= steps[-1] - reach} & set(steps[:-keep])
        return older and older - {self.best()}

    def _begun(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9][0-9]*)", child.name) for child in self.location.children())
        return sorted(int(name[1]) for name in names if name)
