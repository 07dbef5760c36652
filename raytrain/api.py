"""`raytrain.submit` and `raytrain.verify`, which the command line calls too."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING

from raytrain.config.schema.experiment import Experiment
from raytrain.launch.view import View
from raytrain.runs.folder import Result
from raytrain.runs.start import starting_from
from raytrain.terminal.output import Output
from raytrain.terminal.progress import TerminalView
from raytrain.terminal.summary import result_rows
from raytrain.terminal.verdict import show_verdict

if TYPE_CHECKING:
    from raytrain.tools.verification import Verdict


def submit(
    experiment: Experiment,
    *,
    fresh: bool = False,
    start_from: str | None = None,
    weights_only: bool = False,
    debug: bool = False,
    quiet: bool = False,
) -> Result:
    """Train an experiment, or go on with its unfinished run, and return where the run stands.

    `fresh` starts a new run even if one matches. `start_from` names the checkpoint of another run to begin with, as
    `RUN` or `RUN@STEP`, and `weights_only` takes no more of it. `debug` runs one rank in this process. `quiet` prints
    nothing. Raises `InputError` if the experiment cannot start, and `RunFailed` if its run fails.
    """
    if not isinstance(experiment, Experiment):
        raise TypeError("raytrain.submit takes an Experiment. Read a file with raytrain.load(path) first.")
    experiment = starting_from(experiment, start_from, weights_only=weights_only)

    from raytrain.launch import submit as launch  # imports torch

    if quiet:
        return launch.submit(experiment, View(), fresh=fresh, in_process=debug)

    output = Output(sys.stdout)
    with closing(TerminalView(output, live=not debug)) as view:  # a live bar would draw over the debugger's prompt
        result = launch.submit(experiment, view, fresh=fresh, in_process=debug)
    if result.sample:
        output.labelled("Sample", "")
        output.line(result.sample.strip("\n") + "\n", style="cyan")
    for label, text in result_rows(result, experiment):
        output.labelled(label, text)
    return result


def verify(experiment: Experiment, *, steps: int = 3, quiet: bool = False) -> "Verdict":
    """Take an experiment's first steps on its layout and in one plain process, and return how far they differ."""
    from raytrain.launch import verify as launch  # imports torch

    if quiet:
        return launch.verify(experiment, View(), steps)
    output = Output(sys.stdout)
    verdict = launch.verify(experiment, TerminalView(output, live=False), steps)
    show_verdict(verdict, output)
    return verdict
