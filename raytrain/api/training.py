"""The Python API for experiments: submit, trainable, verify and plan."""

import sys
import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raytrain.api import remote
from raytrain.config.defaults import as_written
from raytrain.config.plan import DataSummary
from raytrain.config.schema.experiment import Experiment, suffixed_name
from raytrain.config.sweep.variants import without_sweep
from raytrain.core.errors import InputError
from raytrain.core.text import counted
from raytrain.core.usercode import working_in
from raytrain.launch.connection import jobs_address
from raytrain.runs.folder import Result
from raytrain.runs.lookup import name_of_run
from raytrain.runs.receipts import discard_receipt
from raytrain.runs.start import starting_from
from raytrain.runs.sweeps.trials import SweepResult
from raytrain.terminal.forecast import show_dry_run, show_forecast
from raytrain.terminal.messages import MessageView
from raytrain.terminal.output import Output
from raytrain.terminal.progress import TerminalView
from raytrain.terminal.summary import Rows, result_rows
from raytrain.terminal.trials import TRIALS_SHOWN, SweepView, show_trials, sweep_rows
from raytrain.terminal.verification import show_verify_result

if TYPE_CHECKING:
    from raytrain.verification.comparison import VerifyResult


def submit(
    experiment: Experiment,
    *,
    fresh: bool = False,
    start_from: str | Result | None = None,
    weights_only: bool = False,
    debug: bool = False,
    address: str | None = None,
    detach: bool = False,
    quiet: bool = False,
) -> Result:
    """Train an experiment, or go on with its unfinished run, and return where the run stands.

    `fresh` starts a new run even if one matches. `start_from` names the checkpoint of another run to begin with, as
    `RUN` or `RUN@STEP`, and `weights_only` takes no more of it. `debug` runs one rank in this process. `quiet` prints
    nothing. Raises `InputError` if the experiment cannot start, and `RunFailed` if its run fails.

    `address` is a Ray dashboard's URL, to send it to as a job. With `detach` this returns as soon as it is sent.

    An experiment with a `sweep` section gives a `SweepResult`, which has its `trials` and the `best` of them.
    """
    if not isinstance(experiment, Experiment):
        raise TypeError("raytrain.submit takes an Experiment. Read a file with raytrain.load(path) first.")
    experiment = starting_from(
        experiment, None if start_from is None else name_of_run(start_from), weights_only=weights_only
    )

    if debug and address:
        raise InputError("--debug runs in this process, and --address on a cluster. Choose one.")
    if address := None if debug else address or jobs_address():
        return remote.submit(experiment, address, fresh=fresh, detach=detach, quiet=quiet)
    if detach:
        raise InputError("--detach needs a cluster to leave the run to. Add --address, or use nohup on this machine.")
    discard_receipt(experiment.name)
    output = Output(sys.stdout, quiet=quiet)
    if experiment.sweep and not debug:
        return _submit_sweep(experiment, output, fresh=fresh)

    since = time.monotonic()
    from raytrain.launch import submit as launch  # imports torch

    if experiment.sweep:
        # Under the sweep's own name this run would become the latest, and hide the sweep from commands.
        experiment = _single(experiment, output).model_copy(update={"name": suffixed_name(experiment.name, "-debug")})
    with closing(TerminalView(output, live=not debug)) as view:  # a live bar would draw over the debugger's prompt
        result = launch.submit(experiment, view, fresh=fresh, in_process=debug, since=since)
    _show(result, result_rows(result, experiment), output)
    return result


def trainable(experiment: Experiment, *, metric: str = "val/loss") -> type:
    """The experiment as a trainable for a `ray.tune.Tuner` of your own, whose `param_space` holds dotted keys.

    It reports whenever `metric` is recorded, with the optimizer step as `step`. A `sweep` section plays no part.
    """
    from raytrain.sweep.trainable import ExperimentTrainable  # imports torch and Ray

    return type("raytrain", (ExperimentTrainable,), {"settings": as_written(experiment), "metric": metric})


def verify(experiment: Experiment, *, steps: int = 3, quiet: bool = False) -> "VerifyResult":
    """Take an experiment's first steps on its layout and in one plain process, and return how far they differ."""
    from raytrain.verification import verify as verification  # imports torch

    output = Output(sys.stdout, quiet=quiet)
    result = verification.verify(_single(experiment, output), TerminalView(output, live=False), steps)
    show_verify_result(result, output)
    return result


def plan(
    experiment: Experiment,
    *,
    gpu: str | None = None,
    gpus: int | None = None,
    gpus_per_node: int | None = None,
    gpu_memory_gib: float | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Estimate an experiment on this machine, or on so many GPUs of a kind. Gives what `raytrain plan --json` prints.

    `dry_run` also runs each stage of the real model on fake tensors, and raises `RaytrainError` if that fails.
    """
    from raytrain.data.tokenizing import Means  # imports torch
    from raytrain.planner.described import Description
    from raytrain.planner.dry_run import run_dry
    from raytrain.planner.forecast import forecast

    output = Output(sys.stdout, quiet=quiet)
    experiment = _single(experiment, output)
    if gpus and experiment.scaling.stated_count not in (None, gpus):
        output.line(f"This plans for {counted(gpus, 'GPU')}. To submit it so, set scaling.num_workers to that or auto.")
        scaling = experiment.scaling.model_copy(update={"num_workers": "auto"})
        experiment = experiment.model_copy(update={"scaling": scaling})
    resources = Description(gpu, gpus, gpus_per_node, gpu_memory_gib).resources(experiment)
    found, planner = forecast(experiment, resources, Means(MessageView(output).progress))
    show_forecast(found, output)
    if dry_run:
        assert planner.spec
        with working_in(experiment.working_dir):
            runs = run_dry(found.plan, planner.spec, planner.example(found.plan.micro_batch_size))
        found = replace(found, dry_run=runs)
        show_dry_run(runs, output)
    return found.document()


def prepared_data(experiment: Experiment) -> tuple[Experiment, DataSummary]:
    from raytrain.launch.preparation import prepared  # imports torch

    output = Output(sys.stdout)
    with prepared(_single(experiment, output), TerminalView(output, live=False)) as (experiment, data, _):
        for warning in data.warnings:
            output.warning(warning)
        return experiment, data


def _submit_sweep(experiment: Experiment, output: Output, *, fresh: bool) -> SweepResult:
    from raytrain.sweep.submit import submit_sweep  # imports torch

    with closing(SweepView(output)) as view:
        result = submit_sweep(experiment, view, fresh=fresh)
    show_trials(result, output, most=TRIALS_SHOWN)
    _show(result, sweep_rows(result, experiment), output)
    return result


def _single(experiment: Experiment, output: Output) -> Experiment:
    if not experiment.sweep:
        return experiment
    output.line("This takes one experiment, without the sweep. `sweep=null` and overrides choose its values.")
    return without_sweep(experiment)


def _show(result: Result, rows: Rows, output: Output) -> None:
    if result.sample:
        output.labelled("Sample", "")
        output.line(result.sample.strip("\n") + "\n", style="cyan")
    for label, text in rows:
        output.labelled(label, text)
