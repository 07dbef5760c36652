"""The lines before and after a run."""

import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from raytrain.config.defaults import (
    has_default_rate,
    has_open_rate,
    kind_of_run,
    with_default_rate,
    with_stored_defaults,
)
from raytrain.config.layout import Layout
from raytrain.config.plan import Plan
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import Descent, Sgd
from raytrain.config.schema.model import HuggingFace
from raytrain.core.text import counted
from raytrain.runs.folder import Result
from raytrain.runs.trackers.mlflow import tracking_uri
from raytrain.storage.location import DEFAULT_STORAGE, Location

Rows = Iterator[tuple[str, str]]
_PURPOSES = {"startup": "start-up", "data": "waiting for data"}


def plan_rows(plan: Plan) -> Rows:
    experiment, data, degrees, workers = plan.experiment, plan.data, plan.degrees, plan.workers
    model = [getattr(experiment.model, "preset", None) or Path(experiment.model.type).name]
    if pretrained := getattr(experiment.model, "pretrained", None):
        model = [plan.description.get("built_in", {}).get("type", "hf"), pretrained]
    elif isinstance(experiment.model, HuggingFace):
        model += [plan.description["config"]["model_type"]]
    if sizes := plan.description.get("built_in"):
        model += [counted(sizes["layers"], "layer"), f"width {sizes['hidden']}"]
    if plan.parameters:
        model += [counted(plan.parameters, "parameter")]
        model += [f"{plan.trained_parameters:,} of them trained"] * (plan.trained_parameters != plan.parameters)
    model += ["frozen in nf4"] * bool(getattr(experiment.model, "quantize", None))
    yield "Model", ", ".join(model)
    if not (loss := experiment.loss).is_supervised:
        frozen = (
            f", {loss.frozen_key} {loss.frozen_model} ({counted(plan.frozen.parameters, 'parameter')})"
            if plan.frozen
            else ""
        )
        yield "Loss", loss.type + frozen

    training = "a stream of" if data.is_stream else f"{data.train_samples:,}"
    samples = f"{training} training and {data.val_samples:,} validation samples"
    about = "about " * (data.longest_sample != data.tokens_per_sample)
    length = f" of {about}{data.tokens_per_sample:,} tokens" if data.tokens_per_sample else ""
    vocabulary = f", vocabulary {data.vocab_size:,}" if data.vocab_size else ""
    yield "Data", f"{Path(experiment.data.type).name}, {samples}{length}{vocabulary}"

    batch = experiment.train.global_batch_size
    epochs = "" if data.is_stream else f" ({round(plan.steps * batch / data.train_samples, 2) or 'under 0.01'} epochs)"
    yield "Train", f"{counted(plan.steps, 'step')} of {counted(batch, 'sample')}{epochs}"
    if isinstance(optimizer := experiment.optimizer, Descent):
        rate = experiment.template(("optimizer", "lr"), optimizer.lr) or f"{optimizer.lr:g}"
        yield "", f"{optimizer.type}, learning rate {rate}{_rate_origin(experiment, optimizer)}"

    if start := plan.start:
        yield "From", f"{start.run} at step {start.step:,}{', its weights only' * start.weights_only}"

    each = " each" * (degrees.workers > 1)
    device = workers.device_name if workers.gpu else f"CPU, {counted(workers.threads, 'thread')}{each}"
    layout = describe_layout(plan.layout, batch, is_traced=bool(plan.pipeline and plan.pipeline.opaque is not None))
    yield "Layout", f"{counted(degrees.workers, 'worker')} ({device}): {layout}"
    stages = plan.pipeline.stages if plan.pipeline else ()
    for index, stage in enumerate(stages):
        place = f" on pipeline rank {stage.rank}" if len(stages) > degrees.pipeline else ""
        yield "", f"stage {index}{place}: {_abridged(stage.modules)} ({counted(stage.parameters, 'parameter')})"

    savings = [f"{plan.layout.activation_checkpointing} activation checkpointing"] * (
        plan.layout.activation_checkpointing != "none"
    )
    savings += ["optimizer on the host"] * experiment.performance.offload
    savings += ["float8 products"] * experiment.performance.float8
    savings += ["fused loss"] * bool(plan.fused_head) + ["CUDA graphs"] * plan.cuda_graphs
    reason = f" ({plan.compile_reason})" if plan.compile_reason else ""
    yield "Compute", ", ".join([plan.precision, *savings, f"{'compiled' if plan.compile else 'not compiled'}{reason}"])


def _rate_origin(experiment: Experiment, optimizer: Descent) -> str:
    if not has_default_rate(experiment):
        return ""
    if has_open_rate(experiment) and experiment.start_from and not experiment.start_from.weights_only:
        return " (that of the run it starts from)"
    if with_default_rate(with_stored_defaults(experiment, {})).optimizer != optimizer:
        return " (the default when this run began)"
    return f" (the default for {'sgd' if isinstance(optimizer, Sgd) else kind_of_run(experiment)})"


def describe_layout(layout: Layout, global_batch_size: int, *, is_traced: bool = False) -> str:
    degrees = layout.degrees
    sharding = "sharded" if degrees.shard == degrees.copies else f"sharded in groups of {degrees.shard}"
    axes = [f"data {degrees.data}" + f" ({sharding})" * (degrees.shard > 1)]
    axes[0] += f" (experts over {degrees.expert})" * (degrees.expert > 1)
    axes += [f"context {degrees.context}"] * (degrees.context > 1)
    axes += [f"tensor {degrees.tensor}" + " (with sequence)" * layout.sequence] * (degrees.tensor > 1)
    axes += [f"pipeline {degrees.pipeline} ({layout.schedule}{', traced' * is_traced})"] * (degrees.pipeline > 1)
    microbatches = counted(layout.microbatches(global_batch_size), "microbatch", "microbatches")
    return f"{' x '.join(axes)}, {microbatches} of {layout.micro_batch_size}"


def _abridged(modules: tuple[str, ...]) -> str:
    """`blocks.0, blocks.1, blocks.2` as `blocks.0-2`."""
    runs = (list(names) for _, names in groupby(modules, key=lambda name: name.rstrip("0123456789")))
    return ", ".join(names[0] + (f"-{names[-1].rpartition('.')[2]}" if names[1:] else "") for names in runs)


def result_rows(result: Result, experiment: Experiment) -> Rows:
    losses = [
        f"{name} {value:.4f}"
        for name in dict.fromkeys(["train/loss", "val/loss", experiment.monitor.metric])
        if (value := result.metrics.get(name)) is not None
    ]
    yield result.status.capitalize(), ", ".join([f"{result.run} at step {result.step:,}", *losses])
    if result.mean_step_time_s:
        yield "Speed", f"{result.mean_step_time_s:.3g} s a step on average, the first left out"
    yield from time_rows(result)
    yield "Folder", result.path
    yield from tracker_rows(result, experiment)


def time_rows(result: Result) -> Rows:
    if total := sum(result.time_s.values()):
        parts = [f"{_PURPOSES.get(name, name)} {seconds:,.1f} s" for name, seconds in result.time_s.items()]
        yield "Time", f"{total:,.1f} s: {', '.join(parts)}"


def tracker_rows(result: Result, experiment: Experiment) -> Rows:
    if result.mlflow_run_id and experiment.tracking.mlflow:
        yield "MLflow", _how_to_open(experiment.tracking.mlflow.tracking_uri, experiment.storage)
    if experiment.tracking.tensorboard:
        yield "Curves", shlex.join(["tensorboard", "--logdir", result.path])


def _how_to_open(stated_uri: str | None, storage: str) -> str:
    uri = tracking_uri(stated_uri, Location(storage))
    if uri.startswith(("http://", "https://")):
        return uri
    is_usual = Location(storage).local == Path(DEFAULT_STORAGE).absolute() or storage == DEFAULT_STORAGE
    options = [] if is_usual else ["--storage", storage]
    options += [] if uri == tracking_uri(None, Location(storage)) else ["--tracking-uri", uri]
    return shlex.join(["raytrain", "ui", *options])
