"""Printing text that may hold anything a user wrote."""

import re
from typing import IO

from rich.console import Console
from rich.text import Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LABEL_WIDTH = 9


class Output:
    """Never reads its text as markup or as escape codes, and never wraps it, so that paths can be copied."""

    def __init__(self, stream: IO[str]) -> None:
        self.console = Console(file=stream, soft_wrap=True, highlight=False)

    def line(self, text: str = "", style: str = "") -> None:
        self.console.print(Text(_printable(text), style))

    def labelled(self, label: str, text: str) -> None:
        self.console.print(Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), _printable(text)))

    def warning(self, text: str) -> None:
        self.console.print(Text.assemble(("warning: ", "bold yellow"), _printable(text)))

    def error(self, text: str) -> None:
        self.console.print(Text.assemble(("error: ", "bold red"), _printable(text)))


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
