"""Writes the README's picture, from what the quickstart and `status` print."""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parents[1]
COMMANDS = ["submit quickstart.yaml parallel.pipeline=2 sample=null logging.every=20", "status quickstart"]
WIDTH = 126


def main() -> None:
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    # Colours, and plain lines in place of the bar that a terminal would redraw.
    variables = os.environ | {"FORCE_COLOR": "1", "TTY_INTERACTIVE": "0", "COLUMNS": str(WIDTH)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "quickstart.yaml").write_bytes((ROOT / "experiments/quickstart.yaml").read_bytes())
        for command in COMMANDS:
            arguments = [sys.executable, "-m", "raytrain", *command.split()]
            printed = subprocess.check_output(arguments, cwd=folder, env=variables, text=True, timeout=900)
            console.print(f"$ raytrain {command}", style="bold green", highlight=False)
            for line in printed.replace(f"{folder}/", "").splitlines():
                if not re.match(r"step \d+/\d+  loss|starting \d+ worker", line):  # a terminal has these in the bar
                    console.print(Text.from_ansi(line))
    # Some viewers would drop the spaces with which the curve's lines begin.
    picture = console.export_svg(title="", unique_id="run").replace("<svg ", '<svg xml:space="preserve" ', 1)
    # Rich would have each reader's browser fetch a font.
    (ROOT / "docs/run.svg").write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    main()
