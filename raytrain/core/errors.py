"""Errors that are shown to the user as a message, without a traceback of raytrain's own."""

import traceback
from pathlib import Path

from raytrain.core.secrets import redact

_PACKAGE = Path(__file__).parent.parent
_FRAMES_SHOWN = 6


class RaytrainError(Exception):
    exit_status = 1
    rank: int | None = None
    """The worker in which it began, if it began in one."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(RaytrainError):
    """Something that the user gave cannot work. The message says where, and how to fix it."""

    exit_status = 2


class TransientError(RaytrainError):
    """A fault of the machines and not of the experiment, so a later submit may do better."""


class UserFunctionError(RaytrainError):
    """All ranks raise it alike, while the weights are those of a whole step. So that step can still be saved."""


def user_traceback(error: BaseException) -> str:
    """Format an exception from the user's first frame on, or whole if their code played no part."""
    frames = traceback.extract_tb(error.__traceback__)
    first = next((index for index, frame in enumerate(frames) if is_users_file(frame.filename)), None)
    if first is None:
        # Libraries wrap what the user's code raised: pipeline stages do, for one.
        cause = error.__cause__
        return user_traceback(cause) if cause else "".join(traceback.format_exception(error)).rstrip()
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list(frames[first:])
    return "".join(report.format()).rstrip()


def user_stack(frames: traceback.StackSummary) -> str:
    """Format a stack from the user's first frame on, or its innermost frames if their code is not on it."""
    first = next((index for index, frame in enumerate(frames) if is_users_file(frame.filename)), -_FRAMES_SHOWN)
    return "".join(traceback.format_list(frames[first:])).rstrip()


def is_users_file(filename: str) -> bool:
    path = Path(filename)
    standard_library = Path(traceback.__file__).parent
    return (
        path.is_absolute()
        and not path.is_relative_to(_PACKAGE)
        and not path.is_relative_to(standard_library)
        and not {"site-packages", "dist-packages"} & set(path.parts)
    )


def model_line(error: BaseException | None = None) -> str | None:
    """The innermost line of a model's code on the error's way, or else on the present stack."""
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    start = next((index for index, frame in enumerate(frames) if frame.name == "forward"), len(frames))
    in_model = [frame for frame in frames[start:] if is_users_file(frame.filename) or "modeling_" in frame.filename]
    return f"{in_model[-1].filename}:{in_model[-1].lineno}:\n    {in_model[-1].line}" if in_model else None
