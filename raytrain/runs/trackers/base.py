"""What every tracker does, and what it is told about a run."""

from collections.abc import Sequence
from typing import Any, Protocol

from raytrain.config import yaml12
from raytrain.config.tree import dotted, flatten
from raytrain.runs.folder import RunFolder, Status
from raytrain.runs.record import Line

SERVER_PATIENCE_S = 4.0
"""How long a server may hold up the end of a run."""


class Tracker(Protocol):
    """Any method may raise or hang. After an error it is opened again."""

    name: str
    is_remote: bool

    def load(self) -> None:
        """Import its library, which takes seconds that say nothing about its server."""

    def open(self) -> str:
        """Find or create the run's counterpart, and give what identifies it."""

    def log(self, lines: Sequence[Line]) -> int:
        """Add the values that it does not hold yet, and give their number."""

    def finish(self, status: Status) -> None: ...


def settings_of(run: RunFolder) -> dict[str, Any]:
    """The stored experiment by dotted keys, with what each `auto` came to."""
    stored = yaml12.read_plain(run.experiment_text(), str(run.experiment_file))
    settings = {dotted(path): value for path, value in flatten(stored).items()}
    choices = attempt["choices"] if (attempt := run.last_attempt()) else {}
    return settings | {key: value for key, value in choices.items() if settings.get(key) == "auto"}
