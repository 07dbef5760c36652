"""Commands that look at runs."""

import sys
from typing import Annotated

import typer

from raytrain.cli.reporting import reporting
from raytrain.core.secrets import mask_credentials
from raytrain.core.storage import Location
from raytrain.terminal.output import Output


def ui(
    storage: Annotated[str, typer.Option(help="The folder that holds the runs.")] = "runs",
    tracking_uri: Annotated[str | None, typer.Option(help="Default: MLFLOW_TRACKING_URI, else the storage's.")] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    browser: Annotated[bool, typer.Option(help="Open a browser, if there is a screen.")] = True,
) -> None:
    """Open MLflow's pages for your runs.

    Example: raytrain ui --storage runs --port 5001
    """
    from raytrain.runs.trackers import mlflow, mlflow_ui

    with reporting(), mlflow_ui.serving(mlflow.tracking_uri(tracking_uri, Location(storage)), port) as pages:
        Output(sys.stdout).line(f"MLflow is at {mask_credentials(pages.url)}{' (Ctrl-C stops it)' * pages.is_ours}")
        if browser:
            pages.open_in_browser()
        pages.wait()
