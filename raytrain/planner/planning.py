"""Resolving every `auto`."""

import math

from raytrain.config.layout import Degrees, degrees, divisors
from raytrain.config.loader import check, refusal
from raytrain.config.plan import DataSummary, Plan, Workers
from raytrain.config.rules import Conflict
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import Transformer
from raytrain.config.schema.running import Precision
from raytrain.core import devices, usercode
from raytrain.core.blueprint import Blueprint
from raytrain.core.errors import InputError, RaytrainError
from raytrain.models.build import build_model, without_weights
from raytrain.planner.resources import Resources, choose_workers
from raytrain.planner.stages import count_parameters, split_into_stages

_CPU_TOKEN_BUDGET, _GPU_TOKEN_BUDGET = 2048, 8192
_TOKENS_IN_OTHER_SAMPLES = 32
"""What a sample that is not tokens counts as."""
_COMPILING_PAYS_AFTER_S = 300
"""Compiling takes about half a minute and saves a tenth of the time or more."""


def make_plan(experiment: Experiment, data: DataSummary, resources: Resources) -> Plan:
    count, gpu, reserved = choose_workers(experiment, resources)
    steps = _steps(experiment, data)
    length = {"max_steps": steps, "epochs": None, "max_tokens": None}
    check(
        experiment,
        scaling=experiment.scaling.model_copy(update={"num_workers": count}),
        train=experiment.train.model_copy(update=length),
    )
    _check_against_data(experiment, data)
    _check_user_code(experiment)

    layout, hardware = degrees(experiment.parallel, count), resources.hardware(gpu)
    workers = Workers(gpu, max(1, int(reserved["CPU"])), reserved, hardware.name)
    blueprint = _outline(experiment, data)
    parameters = count_parameters(blueprint.module) if blueprint else None
    precision: Precision = "bf16" if hardware.fast_bf16 else "fp32"
    if experiment.performance.precision != "auto":
        precision = experiment.performance.precision
    flops = 6 * (parameters or 0) * max(data.tokens_per_sample, 1) * experiment.train.global_batch_size * steps
    seconds = flops / count / devices.typical_flops(gpu, precision, workers.threads) if parameters else None
    compile_, compile_reason = _choose_compile(experiment, hardware, seconds)

    loader_processes = experiment.data.workers
    if loader_processes == "auto":
        loader_processes = 2 if gpu and isinstance(experiment.data, UserCode) else 0
    return Plan(
        experiment=experiment,
        data=data,
        steps=steps,
        parameters=parameters,
        workers=workers,
        degrees=layout,
        schedule="1f1b" if experiment.parallel.schedule == "auto" else experiment.parallel.schedule,
        stages=split_into_stages(blueprint, layout.pipeline) if blueprint and layout.pipeline > 1 else (),
        micro_batch_size=_micro_batch_size(experiment, data, layout, gpu),
        precision=precision,
        compile=compile_,
        compile_reason=compile_reason,
        loader_processes=loader_processes,
    )


def _steps(experiment: Experiment, data: DataSummary) -> int:
    train = experiment.train
    if train.max_steps:
        return train.max_steps
    if train.epochs:
        return max(1, math.ceil(round(train.epochs * data.train_samples / train.global_batch_size, 6)))
    if not data.tokens_per_sample:
        raise refusal(experiment, Conflict(("train.max_tokens",), "these samples are not tokens. Use max_steps."))
    assert train.max_tokens
    return math.ceil(train.max_tokens / (data.tokens_per_sample * train.global_batch_size))


def _check_against_data(experiment: Experiment, data: DataSummary) -> None:
    model, found = experiment.model, []
    if isinstance(model, Transformer) and model.vocab_size and model.vocab_size < (data.vocab_size or 0):
        found.append(Conflict(("model.vocab_size",), f"is less than the data's {data.vocab_size:,} tokens. Remove it."))
    if experiment.eval.every and not data.val_samples:
        mend = "Set data.val_fraction or data.val_samples, return `val` from your dataset, or set this to null."
        found.append(Conflict(("eval.every",), f"there is no validation data. {mend}"))
    if (experiment.train.overfit_samples or 0) > data.train_samples:
        found.append(Conflict(("train.overfit_samples",), f"the data has {data.train_samples:,} samples. Lower it."))
    if found:
        raise refusal(experiment, *found)


def _check_user_code(experiment: Experiment) -> None:
    """A misspelt name shows here at once, and not after the workers have started."""
    for key, reference in experiment.references().items():
        try:
            usercode.resolve(reference)
        except InputError as error:
            raise refusal(experiment, Conflict((key,), str(error))) from None
    model = experiment.model
    if isinstance(model, UserCode) and (why := usercode.signature_mismatch(usercode.resolve(model.type), **model.args)):
        raise refusal(experiment, Conflict(("model.args", "model.type"), f"{model.type} rejects these: {why}."))


def _outline(experiment: Experiment, data: DataSummary) -> Blueprint | None:
    try:
        with without_weights():
            return build_model(experiment, data.vocab_size)
    except RaytrainError:
        return None  # a user's factory may need real tensors; if it is at fault, the workers will say so


def _micro_batch_size(experiment: Experiment, data: DataSummary, layout: Degrees, gpu: bool) -> int:
    if experiment.parallel.micro_batch_size != "auto":
        return experiment.parallel.micro_batch_size
    share = experiment.train.global_batch_size // layout.data
    budget = (_GPU_TOKEN_BUDGET if gpu else _CPU_TOKEN_BUDGET) // (data.tokens_per_sample or _TOKENS_IN_OTHER_SAMPLES)
    return max((size for size in divisors(share) if size <= budget and share // size >= layout.pipeline), default=1)


def _choose_compile(experiment: Experiment, hardware: devices.Hardware, seconds: float | None) -> tuple[bool, str]:
    wanted = experiment.performance.compile
    if wanted is True and not hardware.can_compile:
        message = "there is no compiler. Install g++ (and Triton, for GPUs), or set this to auto."
        raise refusal(experiment, Conflict(("performance.compile",), message))
    if wanted != "auto":
        return wanted, ""
    if not hardware.can_compile:
        return False, "no compiler was found"
    if seconds is None:
        return False, "the model's size is unknown"
    if seconds < _COMPILING_PAYS_AFTER_S:
        return False, "the run is too short to repay it"
    return True, "the run is long enough to repay it"
