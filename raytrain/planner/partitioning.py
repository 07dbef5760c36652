"""Partitioning a model over the tensor and pipeline axes, or saying why it cannot be."""

from collections.abc import Callable
from contextlib import suppress

from raytrain.config.layout import Degrees, Layout, divisors
from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, Pipeline, TensorSplit
from raytrain.config.rules.base import near
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.text import counted
from raytrain.models.build import model_for
from raytrain.models.meta_device import without_weights
from raytrain.parallel.tensor.plan import resolve_tensor_plan
from raytrain.planner.estimates.cost_profile import CostProfile
from raytrain.planner.stages import Request, plan_pipeline
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import is_within


def outline_model(experiment: Experiment, data: DataSummary, *, is_needed: bool) -> ModelSpec | None:
    """The model without its weights. None for a user's that cannot be built so, if nothing has to be known of it."""
    with blaming(experiment, "model"):
        try:
            with without_weights():
                return model_for(experiment, data)
        except RaytrainError as error:
            if not isinstance(experiment.model, UserCode) or isinstance(error, InputError):
                raise
        # A user's factory may need real tensors. If it is simply at fault, this or the workers will say so.
        return model_for(experiment, data) if is_needed or getattr(experiment.optimizer, "groups", None) else None


def tensor_styles(spec: ModelSpec, experiment: Experiment) -> dict[str, str]:
    """How tensor parallelism would split the model, if it can."""
    with suppress(InputError):
        plan = experiment.parallel.tensor_plan
        return dict(resolve_tensor_plan(spec, plan, 1, sequence=False, gathers_logits=False).styles)
    return {}


def partition_model(
    spec: ModelSpec, experiment: Experiment, cost_profile: CostProfile, example: Callable[[int], Batch], layout: Layout
) -> tuple[TensorSplit | None, Pipeline | None]:
    """How the tensor and pipeline axes divide the model. `example` gives a microbatch of a size."""
    parallel, degrees, samples = experiment.parallel, layout.degrees, layout.micro_batch_size
    with blaming(experiment, "performance.activation_checkpointing"):
        if layout.activation_checkpointing != "none" and not spec.blocks:
            raise InputError(
                "the model has no blocks to recompute. Keep its layers in an nn.ModuleList or nn.Sequential."
            )

    with blaming(experiment, "parallel.expert"):
        _check_experts(spec, degrees.expert)
    with blaming(experiment, "parallel.context"):
        _check_context(spec, degrees)

    def flops_of(module: str) -> float:
        costs = [part.on(1, False) for part in cost_profile.parts if is_within(part.name, module)]
        return samples * sum(cost.products + cost.attention for cost in costs)

    with blaming(experiment, "model"):
        if degrees.workers > 1 and spec.description.get("config", {}).get("model_type") == "reformer":
            raise InputError("its reversible layers run backward passes of their own. Train it on one worker.")
    with blaming(experiment, "model.quantize"):
        if spec.quantized and degrees.tensor > 1:
            raise InputError("cutting a matrix would change its blocks of 64. Use parallel.shard or parallel.pipeline.")
    tensor = pipeline = None
    if degrees.tensor > 1:
        with blaming(experiment, "parallel.tensor_plan" if parallel.tensor_plan else "parallel.tensor"):
            tensor = resolve_tensor_plan(
                spec,
                parallel.tensor_plan,
                degrees.tensor,
                sequence=layout.sequence,
                gathers_logits=experiment.needs_whole_logits,
            )
    if degrees.pipeline > 1:
        request = Request(
            workers=degrees.pipeline,
            stages=layout.stages,
            schedule=layout.schedule,
            starts=None if parallel.split == "auto" else parallel.split,
            kept_whole=[*tensor.sequence_blocks, *tensor.styles] if tensor else [],
            microbatches=layout.microbatches(experiment.train.global_batch_size),
            flops_of=flops_of,
            example=lambda: example(samples),
        )
        with blaming(experiment, "parallel.pipeline" if parallel.split == "auto" else "parallel.split"):
            pipeline = plan_pipeline(spec, request)
    return tensor, pipeline


def _check_experts(spec: ModelSpec, degree: int) -> None:
    if degree == 1:
        return
    if not spec.mixture or not spec.mixture.layers:
        raise InputError(
            "the model has no experts that are stacked as transformers' grouped kernels take them. Remove it."
        )
    if (count := spec.mixture.count) % degree:
        raise InputError(f"{degree} workers cannot share {count} experts evenly. Use {near(degree, divisors(count))}.")
    if odd := [
        name
        for layer in spec.mixture.layers
        for name, one in spec.module.get_submodule(layer).named_parameters(layer)
        if len(one) != count
    ]:
        raise InputError(f"all experts share `{odd[0]}`, so they cannot be spread. Use parallel.shard.")


def _check_context(spec: ModelSpec, degrees: Degrees) -> None:
    if degrees.context == 1:
        return
    if not spec.has_document_attention or not spec.attention_heads:
        raise InputError(
            "it needs a causal model in which only attention, without dropout, reaches across tokens, and this is "
            "none. Set any attention dropout to 0 in model.config, or remove this key."
        )
    if (heads := spec.attention_heads[0] // degrees.tensor) % degrees.context:
        hint = near(degrees.context, divisors(heads))
        raise InputError(f"{degrees.context} workers cannot share {counted(heads, 'head')} evenly. Use {hint}.")
