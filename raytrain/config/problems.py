"""What is wrong with an experiment, and where."""

from collections.abc import Iterable
from dataclasses import dataclass

from raytrain.config.tree import Origin
from raytrain.core.errors import InputError
from raytrain.core.secrets import mask_credentials

_MOST_SHOWN = 50


@dataclass(frozen=True)
class Problem:
    origin: Origin | None
    key: str
    message: str
    """What is wrong, then how to mend it."""

    def __str__(self) -> str:
        return mask_credentials(": ".join(str(part) for part in (self.origin, self.key[:200], self.message) if part))


class ExperimentError(InputError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=_position)
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"... and {len(self.problems) - _MOST_SHOWN} more")
        return "\n".join(lines)


def _position(problem: Problem) -> tuple[str, int]:
    return (problem.origin.file, problem.origin.line or 0) if problem.origin else ("", 0)
