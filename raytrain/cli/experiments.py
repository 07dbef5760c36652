"""Commands that take experiment files."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from raytrain.api import starting
from raytrain.cli.reporting import Address, Files, Json, reporting
from raytrain.config import templates, yaml12
from raytrain.config.loader import load, missing_data
from raytrain.config.reference import json_schema, key_reference
from raytrain.core.errors import InputError
from raytrain.core.text import listed
from raytrain.terminal.output import Output
from raytrain.terminal.streams import unredacted
from raytrain.terminal.trials import describe_search


def submit(
    arguments: Files,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start a new run, even if one matches.")] = False,
    start_from: Annotated[
        str | None, typer.Option("--from", metavar="RUN[@STEP]", help="Start a new run from another's checkpoint.")
    ] = None,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="With --from, take the weights alone.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Run one rank in this process, for breakpoint().")] = False,
    address: Address = None,
    detach: Annotated[bool, typer.Option("--detach", help="With --address, return as soon as it is sent.")] = False,
    as_json: Json = False,
) -> None:
    """Train an experiment or run its sweep, going on from where it has stopped.

    Example: raytrain submit experiment.yaml optimizer.lr=3e-4 parallel.pipeline=2
    """
    from raytrain.api import training as api

    with reporting(as_json) as emit:
        experiment = load(*arguments)
        result = api.submit(
            experiment,
            fresh=fresh,
            start_from=start_from,
            weights_only=weights_only,
            debug=debug,
            address=address,
            detach=detach,
        )
        emit(asdict(result))


def plan(
    arguments: Files,
    gpu: Annotated[str | None, typer.Option(metavar="KIND", help="Plan for such GPUs: H100, A100, L4...")] = None,
    gpus: Annotated[int | None, typer.Option(help="How many, in place of scaling.num_workers.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(help="Default: 8.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GIB", help="If it is not the usual amount.")] = None,
    network: Annotated[float | None, typer.Option(metavar="GBIT", help="A node's rate: scaling.network_gbit.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Also run each stage on fake tensors.")] = False,
    as_json: Json = False,
) -> None:
    """Estimate memory, traffic and time, here or on other GPUs. Exits with 1 if the layout does not fit.

    Example: raytrain plan experiment.yaml parallel=auto --gpu H100 --gpus 64
    """
    from raytrain.api import training as api

    with reporting(as_json) as emit:
        experiment = load(*arguments, *[f"scaling.network_gbit={network}"] * (network is not None))
        found = api.plan(
            experiment, gpu=gpu, gpus=gpus, gpus_per_node=gpus_per_node, gpu_memory_gib=gpu_memory, dry_run=dry_run
        )
        emit(found)
    raise typer.Exit(0 if found["fits"] else 1)


def verify(
    arguments: Files,
    steps: Annotated[int, typer.Option(min=1, help="How many optimizer steps to compare.")] = 3,
    as_json: Json = False,
) -> None:
    """Check that an experiment's layout computes what one plain process does. Writes no run.

    Example: raytrain verify experiment.yaml parallel.tensor=2 parallel.sequence=true
    """
    from raytrain.api import training as api

    with reporting(as_json) as emit:
        result = api.verify(load(*arguments), steps=steps)
        emit(asdict(result))
    raise typer.Exit(0 if result.matches else 1)


def validate(
    arguments: Files,
    show: Annotated[bool, typer.Option("--show", help="Print the resolved experiment as YAML.")] = False,
    as_json: Json = False,
) -> None:
    """Check an experiment without running it, and list all that is wrong.

    Example: raytrain validate experiment.yaml scaling.num_workers=8 --show
    """
    with reporting(as_json) as emit:
        experiment = load(*arguments)
        for problem in missing_data(experiment):
            Output(sys.stderr).warning(str(problem))
        if show:
            unredacted(sys.stdout).write(yaml12.dump(experiment.public()))
        else:
            search = f": {describe_search(experiment)}" if experiment.sweep else ""
            Output(sys.stdout).line(f"{experiment.public()['name']} is valid{search}.")
        emit(experiment.public())


def init(
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("experiment.yaml"),
    template: Annotated[str | None, typer.Option(help=f"{listed(templates.NAMES)}. Default: text.")] = None,
    source: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="An Axolotl file to convert.")] = None,
    as_json: Json = False,
) -> None:
    """Write a short experiment file that works as it is.

    Example: raytrain init my-dpo.yaml --template dpo
    """
    with reporting(as_json) as emit:
        if template and source:
            raise InputError("--template and --from each say what to write. Choose one.")
        written = starting.from_axolotl(file, source) if source else starting.from_template(file, template or "text")
        output, command = Output(sys.stdout), shlex.join(["raytrain", "submit", written.path])
        for note in written.notes:
            output.line(f"- {note}")
        output.line(f"Wrote {listed([written.path, *written.examples], 'and')}. Train it with: {command}")
        emit(asdict(written))


def schema(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the key reference instead.")] = False,
    _as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Print the JSON Schema of experiment files, for editors.

    Example: raytrain schema > raytrain.schema.json
    """
    sys.stdout.write(key_reference() if markdown else json.dumps(json_schema(), indent=2) + "\n")
