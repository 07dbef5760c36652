"""A run's checkpoints. One counts only once it has its manifest, which is written last and vouches for the rest."""

import json
import re
from dataclasses import dataclass
from typing import Any

from raytrain.core.checksums import Checksum, checksum_of, damage_to
from raytrain.core.storage import Location
from raytrain.runs.documents import DamagedError, encode, read_document

_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    step: int

    @property
    def is_committed(self) -> bool:
        return self._manifest_file.exists()

    def commit(self, files: dict[str, Checksum], state: dict[str, Any], val_loss: float | None) -> None:
        """`files` hold the tensors, and `state` is all the rest."""
        content = encode(state)
        (self.location / _STATE).write(content)
        manifest = {"step": self.step, "val_loss": val_loss, "files": files | {_STATE: checksum_of(content)}}
        self._manifest_file.write(encode(manifest | {"digest": _digest(manifest)}))

    def manifest(self) -> dict[str, Any]:
        manifest = read_document(self._manifest_file, step=int, files=dict, digest=str)
        if manifest["digest"] != _digest(manifest) or manifest["step"] != self.step:
            raise DamagedError(self._manifest_file, "fails its checksum")
        return manifest

    def state(self) -> dict[str, Any]:
        return read_document(self.location / _STATE, step=int, samples=int)

    def val_loss(self) -> float | None:
        try:
            return self.manifest()["val_loss"]
        except DamagedError:
            return None

    def damage(self, share: int = 0, of: int = 1) -> str | None:
        """What is wrong with its files, or with one of so many shares of them."""
        try:
            files = sorted(self.manifest()["files"].items())[share::of]
        except DamagedError as error:
            return error.fault
        return next(filter(None, (damage_to(self.location / name, checksum) for name, checksum in files)), None)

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

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.location / f"step-{step}", step)

    def steps(self) -> list[int]:
        return [step for step in self._begun() if self.at(step).is_committed]

    def best(self) -> int | None:
        """The step of the one with the lowest validation loss."""
        losses = {step: loss for step in self.steps() if (loss := self.at(step).val_loss()) is not None}
        return min(losses, key=losses.__getitem__, default=None)

    def prune(self, keep: int) -> None:
        for step in set(self.steps()[:-keep]) - {self.best()}:
            self.at(step).remove()

    def unfinished(self) -> list[int]:
        return [step for step in self._begun() if not self.at(step).is_committed]

    def _begun(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9][0-9]*)", child.name) for child in self.location.children())
        return sorted(int(name[1]) for name in names if name)
