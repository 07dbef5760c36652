"""The planner: from an experiment and resources to a plan with every `auto` resolved."""

import math
from contextlib import suppress
from functools import cache, partial
from typing import Any

from pydantic import ValidationError

from raytrain.config.layout import Degrees, Layout, degrees
from raytrain.config.loader import blaming, check, refusal
from raytrain.config.plan import DataSummary, FrozenLayout, OutputLayer, Pipeline, Plan, Start, TensorSplit, Workers
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import Section
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import Pretrained
from raytrain.config.schema.running import Parallel, Performance, Precision
from raytrain.core.text import listed
from raytrain.data.batches import Batches
from raytrain.data.sources import kind_of, open_source
from raytrain.models.hugging_face import with_problem_type
from raytrain.models.pretrained import built_in_for
from raytrain.planner.acceleration import Acceleration, Accelerator
from raytrain.planner.checks import (
    check_against_data,
    check_against_model,
    check_batch_norms,
    check_optimizer,
    check_pretrained,
    check_profile,
    check_rewards,
    check_user_code,
    idle_settings,
    model_notes,
)
from raytrain.planner.choosing import Chooser
from raytrain.planner.estimates.estimator import Estimator
from raytrain.planner.estimates.machine import machine_of
from raytrain.planner.frozen import FrozenModel
from raytrain.planner.model_analysis import ModelAnalysis
from raytrain.planner.partitioning import outline_model, partition_model, tensor_styles
from raytrain.planner.resources import Resources, choose_workers, workers_per_node
from raytrain.planner.search import open_layouts
from raytrain.runs.folder import Attempt
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec

_TOKENS_AT_ONCE, _TOKENS_IN_OTHER_SAMPLES = 2048, 32
"""For a model of which nothing is known: a microbatch's tokens, and what a sample that is not tokens counts as."""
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
    return Planner(experiment, data, resources, start=start, workers=workers, earlier=earlier).plan()


class Planner:
    def __init__(
        self,
        stated: Experiment,
        data: DataSummary,
        resources: Resources,
        *,
        start: Start | None = None,
        workers: int | None = None,
        earlier: Attempt | None = None,
        needs_estimate: bool = False,
        outline: ModelSpec | None = None,
    ) -> None:
        """`outline` is the model, where that is at hand."""
        self._stated, self._data, self._start = stated, data, start
        scaling = stated.scaling.with_workers(workers) if workers else stated.scaling
        count, self._gpu, self._reserved = choose_workers(stated.model_copy(update={"scaling": scaling}), resources)
        hardware = self._hardware = resources.hardware(self._gpu)
        per_node = workers_per_node(resources, count, self._reserved)
        self._circumstances = _circumstances(stated, count, per_node, hardware)
        keeps_choices = earlier and _with_new_keys(earlier["circumstances"], self._circumstances) == self._circumstances
        experiment = _with_choices(stated, earlier["choices"]) if earlier and keeps_choices else stated

        self._steps = _steps(experiment, data, start)
        experiment, sized = _settled(experiment, data, count, self._steps)
        self._experiment = experiment
        wanted = experiment.performance.precision
        self._precision: Precision = wanted if wanted != "auto" else "bf16" if hardware.fast_bf16 else "fp32"
        cores = self._reserved["CPU"] or 1
        self.machine = machine_of(experiment, hardware, self._precision, gpu=self._gpu, cores=cores, per_node=per_node)

        self._source, self._realize = cache(partial(open_source, experiment, data)), cache(self._make_real)
        is_needed = needs_estimate or _needs_model(experiment, count)
        outline = outline or outline_model(experiment, data, is_needed=is_needed)
        self.spec = outline and with_problem_type(outline, experiment.loss, lambda: self.example(1).target)
        analysis = self._analysis = self._analyse(self.spec) if self.spec else None
        self._flops = analysis.flops() if analysis else None
        self._frozen = (
            FrozenModel(experiment, data, analysis, self.example, self._precision, self._gpu)
            if experiment.loss.frozen_model
            else None
        )
        check_rewards(experiment, self.example)
        self._accelerator = Accelerator(
            experiment,
            data,
            analysis,
            hardware,
            self._gpu,
            self._precision,
            self._rough_step_seconds(count),
            self._steps,
        )
        self.estimator = self.chooser = None
        if analysis:
            suited_to = self._accelerator.suited_to
            self.estimator = Estimator(
                experiment,
                analysis.cost_profile,
                self._precision,
                self._steps,
                suited_to,
                self._frozen.bytes if self._frozen else 0,
            )
            self.chooser = Chooser(sized, analysis.spec, self.estimator, self.machine, self._realize)

    def plan(self) -> Plan:
        experiment, data, spec = self._experiment, self._data, self.spec
        layout = self.chooser.best() if self.chooser else self._blind_layout()
        backend, tensor, pipeline, frozen, faster = self._realize(layout)
        estimate = self.estimator.estimate(layout, self.machine, pipeline) if self.estimator else None
        shortage = [self.chooser.shortage(estimate)] if self.chooser and estimate and not estimate.fits else []

        weights = list(spec.module.parameters()) if spec else []
        parameters = sum(weight.numel() for weight in weights)
        memory_is_tight = (
            layout.degrees.shard > 1 or layout.activation_checkpointing != "none" or parameters > _LARGE_MODEL
        )
        threads, loader_processes = max(1, int(self._reserved["CPU"])), experiment.data.workers
        if loader_processes == "auto":
            loader_processes = 2 if self._gpu and experiment.data.is_random and not data.is_stream else 0
        idle = idle_settings(self._stated, layout, self._gpu, compiles=faster.compile)
        guesses = self._analysis.warnings.values() if self._analysis else []
        return Plan(
            experiment=self._stated,
            data=data,
            steps=self._steps,
            parameters=parameters if spec else None,
            trained_parameters=sum(w.numel() for w in weights if w.requires_grad) if spec else None,
            workers=Workers(self._gpu, threads, self._reserved, self._hardware.name, backend, memory_is_tight),
            layout=layout,
            pipeline=pipeline,
            tensor=tensor,
            precision=self._precision,
            compile=faster.compile,
            compile_reason=faster.compile_reason,
            fused_head=faster.fused_head,
            cuda_graphs=faster.cuda_graphs,
            flops=self._flops,
            estimate=estimate,
            loader_processes=loader_processes,
            warnings=(*data.warnings, *idle, *(model_notes(experiment, spec) if spec else ()), *guesses, *shortage),
            description=_description(experiment, data, spec) | _fused_head_entries(faster.fused_head),
            circumstances=self._circumstances,
            start=self._start,
            dropout=experiment.loss.allows_dropout,
            frozen=frozen,
        )

    def _analyse(self, spec: ModelSpec) -> ModelAnalysis:
        check_against_model(self._experiment, self._data, spec)
        styles, length = tensor_styles(spec, self._experiment), kind_of(self._experiment).most_tokens(self._data)
        example = cache(partial(self.example, 2))  # batch statistics need more than one
        return ModelAnalysis(spec, example, styles, length, self._precision, self._gpu)

    def _rough_step_seconds(self, workers: int) -> float:
        batch = self._experiment.train.global_batch_size
        flops = self._flops.of(batch, batch * self._data.tokens_per_sample) if self._flops else 0
        return flops / workers / self.machine.product_flops

    def _make_real(
        self, layout: Layout
    ) -> tuple[str, TensorSplit | None, Pipeline | None, FrozenLayout | None, Acceleration]:
        """Raises if something refuses this layout."""
        experiment, tensor, pipeline = self._experiment, None, None
        check_optimizer(experiment, layout.degrees)
        backend = _backend(experiment, layout.degrees, self._gpu, self._hardware)
        if self.spec and self.estimator:
            tensor, pipeline = partition_model(self.spec, experiment, self.estimator.cost_profile, self.example, layout)
            check_batch_norms(experiment, self.spec, layout, tensor)
        frozen = self._frozen.cut_for(layout) if self._frozen else None
        return backend, tensor, pipeline, frozen, self._accelerator.chosen_for(layout, tensor)

    def example(self, samples: int) -> Batch:
        """A microbatch of the first step."""
        ranks = max(self._experiment.train.global_batch_size // samples, 1)
        return Batches(self._source(), self._experiment, ranks=ranks).train(step=1).rows(0, samples)

    def _blind_layout(self) -> Layout:
        sizes = next(open_layouts(self._experiment, None, self.machine.per_node))
        most = _TOKENS_AT_ONCE // (self._data.longest_sample or _TOKENS_IN_OTHER_SAMPLES)
        return next((layout for layout in reversed(sizes) if layout.micro_batch_size <= most), sizes[0])


def _settled(experiment: Experiment, data: DataSummary, workers: int, steps: int) -> tuple[Experiment, Experiment]:
    """With its workers and steps, checked. The second also has a pretrained model's sizes, for the rules to read."""
    length = {"max_steps": steps, "epochs": None, "max_tokens": None}
    settled = {"scaling": experiment.scaling.with_workers(workers), "train": experiment.train.model_copy(update=length)}
    check(experiment, **settled)
    sized = experiment = experiment.model_copy(update=settled)
    if isinstance(experiment.model, Pretrained):
        with blaming(experiment, "model.pretrained"):
            check_pretrained(experiment, data, sizes := built_in_for(experiment.model))
        sized = experiment.model_copy(update={"model": sizes})
    check_against_data(experiment, data)
    check_user_code(experiment)
    check_profile(experiment, workers)
    return experiment, sized


def _needs_model(experiment: Experiment, workers: int) -> bool:
    parallel = experiment.parallel
    is_only_copied = (
        degrees(parallel, workers).data == workers
        and parallel.expert in (1, "auto")
        and "auto" not in (parallel.tensor, parallel.pipeline)
    )
    return not is_only_copied or experiment.performance.activation_checkpointing != "none"


def _circumstances(experiment: Experiment, workers: int, per_node: int, hardware: devices.Hardware) -> dict[str, Any]:
    return {
        "workers": workers,
        "workers_per_node": per_node,
        "device": hardware.name,
        "memory_gib": round(hardware.memory_bytes / 2**30) if math.isfinite(hardware.memory_bytes) else None,
        "network_gbit": experiment.scaling.network_gbit,
        "compiler": hardware.can_compile,
        **{section: experiment.public()[section] for section in _KEPT_CHOICES},
    }


def _description(experiment: Experiment, data: DataSummary, spec: ModelSpec | None) -> dict[str, Any]:
    own = dict(spec.description) if spec else {}
    is_language_model = (
        own["task"] in ("causal", "seq2seq")
        if own
        else bool(experiment.data.sequence_length) and experiment.task in (None, "causal")
    )
    longest = experiment.data.sequence_length or data.longest_sample
    of_data: dict[str, Any] = {
        "head": data.head,
        "class_weights": list(data.class_weights),
        "preprocessing": data.processor_configs,
    }
    of_data |= {
        "problem_type": data.head.get("problem_type") if experiment.data.is_labelled else None,
        "columns": next((part.columns for part in experiment.data.parts), None),
        "data_task": experiment.task,
        "seq_len": experiment.task and experiment.data.sequence_length,
    }
    return (
        own
        | {key: value for key, value in of_data.items() if value}
        | {
            "max_length": own.get("max_length") or longest,
            "longest_sample": data.longest_sample,
            "is_language_model": is_language_model,
            "is_chat": data.is_chat,
        }
    )


def _fused_head_entries(head: OutputLayer | None) -> dict[str, Any]:
    """For `raytrain eval`, which computes the loss as the run did."""
    changes = {"scale": head.scale, "cap": head.cap} if head else {}
    return {"fused_head": head and head.name, "logit_changes": changes}


def _with_new_keys(stored: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """The raytrain that stored these may have known fewer settings and circumstances."""
    defaults = {"parallel": Parallel().model_dump(), "performance": Performance().model_dump()}
    open_keys = {name: {key: one for key, one in present[name].items() if one == "auto"} for name in _KEPT_CHOICES}
    return present | stored | {name: defaults[name] | open_keys[name] | stored[name] for name in _KEPT_CHOICES}


def _with_choices(experiment: Experiment, choices: dict[str, Any]) -> Experiment:
    """A later raytrain may choose otherwise, and a resumed run would then round differently from an unbroken one."""

    def settled(name: str) -> Section:
        section: Section = getattr(experiment, name)
        chosen = {key: choices.get(f"{name}.{key}", []) for key, value in section if value == "auto"}
        with suppress(ValidationError):  # they are damaged, and are made again
            return section.model_validate(dict(section) | {key: value for key, value in chosen.items() if value != []})
        return section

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
