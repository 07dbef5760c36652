"""Resolving every `auto`."""

import math
from functools import cache, partial
from typing import Any

from raytrain.config.layout import Degrees, degrees, divisors, microbatch_need, schedule_of
from raytrain.config.loader import blaming, check, refusal
from raytrain.config.plan import DataSummary, Plan, Start, Workers
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import Section, UserCode
from raytrain.config.schema.data import ChatData
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import Pretrained
from raytrain.config.schema.running import Parallel, Performance, Precision
from raytrain.core import devices
from raytrain.core.blueprint import Blueprint
from raytrain.core.text import listed
from raytrain.models.pretrained import built_in_for
from raytrain.planner.acceleration import choose_compile, choose_cuda_graphs, choose_fused_head
from raytrain.planner.checks import (
    cautions,
    check_against_data,
    check_against_model,
    check_pretrained,
    check_profile,
    check_user_code,
)
from raytrain.planner.resources import Resources, choose_workers
from raytrain.planner.spreading import first_microbatch, outline_model, spread_model
from raytrain.planner.survey import Survey
from raytrain.runs.folder import Attempt

_CPU_TOKEN_BUDGET, _GPU_TOKEN_BUDGET = 2048, 8192
_TOKENS_IN_OTHER_SAMPLES = 32
"""What a sample that is not tokens counts as."""
_LARGE_MODEL = 200_000_000
_KEPT_CHOICES = ("parallel", "performance")


def make_plan(
    experiment: Experiment,
    data: DataSummary,
    resources: Resources,
    *,
    start: Start | None = None,
    workers: int | None = None,
    earlier: Attempt | None = None,
) -> Plan:
    """`workers` settles their number. `earlier` is the run's last attempt, whose choices may still hold."""
    scaling = experiment.scaling.with_workers(workers) if workers else experiment.scaling
    count, gpu, reserved = choose_workers(experiment.model_copy(update={"scaling": scaling}), resources)
    hardware = resources.hardware(gpu)
    circumstances = {
        "workers": count,
        "device": hardware.name,
        "compiler": hardware.can_compile,
        **{section: experiment.public()[section] for section in _KEPT_CHOICES},
    }
    stated = experiment
    if earlier and _with_new_keys(earlier["circumstances"]) == circumstances:
        experiment = _with_choices(experiment, earlier["choices"])

    steps = _steps(experiment, data, start)
    length = {"max_steps": steps, "epochs": None, "max_tokens": None}
    settled = {"scaling": experiment.scaling.with_workers(count), "train": experiment.train.model_copy(update=length)}
    check(experiment, **settled)
    if isinstance(experiment.model, Pretrained):
        with blaming(experiment, "model.pretrained"):
            check_pretrained(experiment, data, built_in_for(experiment.model), settled)
    layout = degrees(experiment.parallel, count)
    check_against_data(experiment, data)
    check_user_code(experiment, layout)
    check_profile(experiment, layout)

    backend = _backend(experiment, layout, gpu, hardware)
    micro_batch_size = _micro_batch_size(experiment, data, layout, gpu)
    parameters = trained = tensor = pipeline = survey = None
    if blueprint := outline_model(experiment, data, layout):
        check_against_model(experiment, data, blueprint)
        example = cache(partial(first_microbatch, experiment, data, layout, micro_batch_size))
        tensor, pipeline = spread_model(blueprint, experiment, data, layout, micro_batch_size, example)
        parameters = sum(weight.numel() for weight in blueprint.module.parameters())
        trained = sum(weight.numel() for weight in blueprint.module.parameters() if weight.requires_grad)
        survey = Survey(blueprint, example)
    recomputes = experiment.performance.activation_checkpointing != "none"
    memory_is_tight = layout.shard > 1 or recomputes or (parameters or 0) > _LARGE_MODEL
    each = Workers(gpu, max(1, int(reserved["CPU"])), reserved, hardware.name, backend, memory_is_tight)
    precision: Precision = "bf16" if hardware.fast_bf16 else "fp32"
    if experiment.performance.precision != "auto":
        precision = experiment.performance.precision

    arithmetic, batch = survey.arithmetic() if survey else None, experiment.train.global_batch_size
    flops = arithmetic.of(batch, batch * data.tokens_per_sample) if arithmetic else 0
    step_seconds = flops / count / devices.typical_flops(gpu, precision, each.threads)
    compile_, compile_reason = choose_compile(experiment, layout, hardware, step_seconds * steps if survey else None)
    tokens = micro_batch_size * max(data.longest_sample, 1)
    fused_head = choose_fused_head(experiment, survey, tensor, pipeline, precision, tokens)
    microbatches = batch // layout.data // micro_batch_size
    cuda_graphs = choose_cuda_graphs(experiment, data, blueprint, count, gpu, precision, step_seconds, microbatches)

    loader_processes = experiment.data.workers
    if loader_processes == "auto":
        loader_processes = 2 if gpu and isinstance(experiment.data, UserCode) else 0
    return Plan(
        experiment=stated,
        data=data,
        steps=steps,
        parameters=parameters,
        trained_parameters=trained,
        workers=each,
        degrees=layout,
        pipeline=pipeline,
        tensor=tensor,
        micro_batch_size=micro_batch_size,
        precision=precision,
        compile=compile_,
        compile_reason=compile_reason,
        fused_head=fused_head,
        cuda_graphs=cuda_graphs,
        arithmetic=arithmetic,
        loader_processes=loader_processes,
        cautions=(*data.cautions, *cautions(stated, layout, gpu, compiles=compile_)),
        description=_description(experiment, data, blueprint) | {"fused_head": fused_head},
        circumstances=circumstances,
        start=start,
    )


def _description(experiment: Experiment, data: DataSummary, blueprint: Blueprint | None) -> dict[str, Any]:
    own = dict(blueprint.description) if blueprint else {}
    is_language_model = own["task"] in ("causal", "seq2seq") if own else not isinstance(experiment.data, UserCode)
    length = own.get("max_length") or getattr(experiment.data, "seq_len", data.longest_sample)
    return own | {
        "max_length": length,
        "is_language_model": is_language_model,
        "is_chat": isinstance(experiment.data, ChatData),
    }


def _with_new_keys(circumstances: dict[str, Any]) -> dict[str, Any]:
    """The raytrain that stored these may have known fewer settings."""
    defaults = {"parallel": Parallel().model_dump(), "performance": Performance().model_dump()}
    return circumstances | {name: defaults[name] | circumstances[name] for name in _KEPT_CHOICES}


def _with_choices(experiment: Experiment, choices: dict[str, Any]) -> Experiment:
    """A later raytrain may choose otherwise, and a resumed run would then round differently from an unbroken one."""

    def settled(name: str) -> Section:
        section: Section = getattr(experiment, name)
        chosen = {key: choices.get(f"{name}.{key}", []) for key, value in section if value == "auto"}
        return section.model_copy(update={key: value for key, value in chosen.items() if value != []})

    return experiment.model_copy(update={name: settled(name) for name in _KEPT_CHOICES})


def _steps(experiment: Experiment, data: DataSummary, start: Start | None) -> int:
    """The number of the last step. What a run that this one goes on from has done counts towards the length."""
    train = experiment.train
    done, seen = (start.step, start.samples) if start and not start.weights_only else (0, 0)
    if train.max_tokens and not data.tokens_per_sample:
        raise refusal(experiment, Conflict(("train.max_tokens",), "these samples are not tokens. Use max_steps."))
    samples = (
        train.max_tokens / data.tokens_per_sample if train.max_tokens else (train.epochs or 0) * data.train_samples
    )
    steps = train.max_steps or max(1, done + math.ceil(round((samples - seen) / train.global_batch_size, 6)))
    if start and steps <= done:
        message = f"{start.run} has already come to step {done:,}. Make this run longer, or add --weights-only."
        raise refusal(experiment, Conflict(("train.max_steps", "train.epochs", "train.max_tokens"), message))
    return steps


def _backend(experiment: Experiment, layout: Degrees, gpu: bool, hardware: devices.Hardware) -> str:
    stated, default = experiment.parallel.backend, devices.default_backend(gpu)
    backend, reason = default if stated == "auto" else stated, None
    if backend not in hardware.backends:
        reason = f"this build of torch has no {backend}, only {listed(hardware.backends, 'and')}. Use auto."
    elif backend == "nccl" and not gpu:
        reason = "nccl works on GPUs only, and these workers have none. Use gloo, or auto."
    elif backend == "gloo" and gpu and layout.pipeline > 1:
        reason = "gloo cannot send a GPU's activations to the next stage. Use nccl, or auto."
    if reason:
        raise refusal(experiment, Conflict(("parallel.backend",), reason))
    return backend


def _micro_batch_size(experiment: Experiment, data: DataSummary, layout: Degrees, gpu: bool) -> int:
    if experiment.parallel.micro_batch_size != "auto":
        return experiment.parallel.micro_batch_size
    share = experiment.train.global_batch_size // layout.data
    budget = (_GPU_TOKEN_BUDGET if gpu else _CPU_TOKEN_BUDGET) // (data.longest_sample or _TOKENS_IN_OTHER_SAMPLES)
    schedule, stages = schedule_of(experiment.parallel), layout.pipeline
    busy = [
        size
        for size in divisors(share)
        if share // size >= stages and not microbatch_need(schedule, stages, share // size)
    ]
    return max((size for size in busy if size <= budget), default=1)
