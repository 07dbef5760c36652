"""The entry point. Commands import torch and Ray only when they need them, so that the others answer at once."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from raytrain.cli import clusters, data, experiments, runs, trained
from raytrain.cli.exiting import limit_wait_at_exit
from raytrain.core import garbage
from raytrain.core.secrets import remember_credentials
from raytrain.terminal.streams import redact_standard_streams

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    experiments.init,
    experiments.validate,
    data.prepare,
    data.preview,
    experiments.plan,
    experiments.submit,
    experiments.verify,
    clusters.doctor,
    clusters.kuberay,
    runs.runs,
    runs.status,
    runs.trials,
    runs.logs,
    runs.stop,
    runs.sync,
    runs.ui,
    trained.evaluate,
    trained.predict,
    trained.generate,
    trained.export,
    experiments.schema,
):
    summary = (command.__doc__ or "").partition("\n")[0]  # unless it is given, it is cut to the line's width
    app.command("eval" if command is trained.evaluate else None, short_help=summary)(command)
for hidden in (clusters.drive, clusters.drain):
    app.command(hidden=True)(hidden)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"raytrain {version('raytrain')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train what a YAML file describes, on one machine or a Ray cluster. Begin with `raytrain init`."""


def main() -> None:
    garbage.collect_rarely()
    for text in (*sys.argv, *os.environ.values()):  # --storage, --address, MLFLOW_TRACKING_URI
        remember_credentials(text)
    redact_standard_streams()
    try:
        app(prog_name="raytrain")
    except BaseException as end:  # Typer always leaves by one
        limit_wait_at_exit(end.code if isinstance(end, SystemExit) and isinstance(end.code, int) else 1)
        raise
    finally:
        garbage.before_exit()
