"""A run's checkpoints. One counts only once it has its manifest, which is written last."""

import re
from dataclasses import dataclass
from typing import Any

from raytrain.core.storage import Location
from raytrain.runs.documents import encode, read_document


@dataclass(frozen=True)
class Checkpoints:
    location: Location

    def folder(self, step: int) -> Location:
        return self.location / f"step-{step}"

    def steps(self) -> list[int]:
        return [step for step in self._begun() if self._manifest(step).exists()]

    def state(self, step: int) -> dict[str, Any]:
        return read_document(self._manifest(step))["state"]

    def commit(self, step: int, state: dict[str, Any], val_loss: float | None) -> None:
        self._manifest(step).write(encode({"step": step, "val_loss": val_loss, "state": state}))

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep`, and the one with the lowest validation loss."""
        steps = self.steps()
        losses = {step: read_document(self._manifest(step))["val_loss"] for step in steps}
        best = min((step for step in steps if losses[step] is not None), key=losses.__getitem__, default=None)
        for step in steps[:-keep]:
            if step != best:
                self._manifest(step).remove()  # first, so that a half-removed checkpoint does not count
                self.folder(step).remove()

    def discard_unfinished(self) -> None:
        for step in set(self._begun()) - set(self.steps()):
            self.folder(step).remove()

    def _begun(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]+)", child.name) for child in self.location.children())
        return sorted(int(name[1]) for name in names if name)

    def _manifest(self, step: int) -> Location:
        return self.folder(step) / "manifest.json"
