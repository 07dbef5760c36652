"""The lines before and after a run."""

import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from raytrain.config.plan import Plan
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import Transformer
from raytrain.core.storage import Location
from raytrain.core.text import counted
from raytrain.runs.folder import Result
from raytrain.runs.trackers.mlflow import default_tracking_uri, tracking_uri

Rows = Iterator[tuple[str, str]]


def plan_rows(plan: Plan) -> Rows:
    experiment, data, degrees, workers = plan.experiment, plan.data, plan.degrees, plan.workers
    model = [Path(experiment.model.type).name]
    if isinstance(experiment.model, Transformer):
        model += [counted(experiment.model.layers, "layer"), f"width {experiment.model.hidden}"]
    yield "Model", ", ".join([*model, *([counted(plan.parameters, "parameter")] if plan.parameters else [])])

    samples = f"{data.train_samples:,} training and {data.val_samples:,} validation samples"
    length = f" of {data.tokens_per_sample:,} tokens" if data.tokens_per_sample else ""
    vocabulary = f", vocabulary {data.vocab_size:,}" if data.vocab_size else ""
    yield "Data", f"{Path(experiment.data.type).name}, {samples}{length}{vocabulary}"

    batch = experiment.train.global_batch_size
    epochs = plan.steps * batch / data.train_samples
    yield (
        "Train",
        f"{counted(plan.steps, 'step')} of {counted(batch, 'sample')} ({round(epochs, 2) or 'under 0.01'} epochs)",
    )

    device = workers.device_name if workers.gpu else f"CPU, {counted(workers.threads, 'thread')} each"
    schedule = f" ({plan.schedule})" if plan.stages else ""
    yield (
        "Layout",
        f"{counted(degrees.workers, 'worker')} ({device}): data {degrees.data} x pipeline {degrees.pipeline}{schedule}"
        f", {counted(plan.microbatches, 'microbatch', 'microbatches')} of {plan.micro_batch_size}",
    )
    for index, stage in enumerate(plan.stages):
        yield "", f"stage {index}: {_abridged(stage.modules)} ({counted(stage.parameters, 'parameter')})"
    reason = f" ({plan.compile_reason})" if plan.compile_reason else ""
    yield "Compute", f"{plan.precision}, {'compiled' if plan.compile else 'not compiled'}{reason}"


def _abridged(modules: tuple[str, ...]) -> str:
    """`blocks.0, blocks.1, blocks.2` as `blocks.0-2`."""
    runs = (list(names) for _, names in groupby(modules, key=lambda name: name.rstrip("0123456789")))
    return ", ".join(names[0] + (f"-{names[-1].rpartition('.')[2]}" if names[1:] else "") for names in runs)


def result_rows(result: Result, experiment: Experiment) -> Rows:
    losses = [
        f"{name} {value:.4f}" for name in ("train/loss", "val/loss") if (value := result.metrics.get(name)) is not None
    ]
    yield result.status.capitalize(), ", ".join([f"{result.run} at step {result.step:,}", *losses])
    yield "Folder", result.path
    if result.mlflow_run_id and experiment.tracking.mlflow:
        yield "MLflow", experiment.redact(_how_to_open(experiment.tracking.mlflow.tracking_uri, experiment.storage))


def _how_to_open(stated_uri: str | None, storage: str) -> str:
    uri, folder = tracking_uri(stated_uri, Location(storage)), Location(storage).local
    if uri.startswith(("http://", "https://")):
        return uri
    if uri == tracking_uri(None, Location("runs")):
        return "raytrain ui"
    if folder and uri == default_tracking_uri(Location(storage)):
        return shlex.join(["raytrain", "ui", "--storage", str(folder)])
    return shlex.join(["raytrain", "ui", "--tracking-uri", uri])
