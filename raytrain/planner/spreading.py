"""Looking at the model, to decide where its layers go or to say why they cannot."""

from collections.abc import Callable

from raytrain.config.layout import Degrees, schedule_of, stage_count
from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, Pipeline, TensorSplit
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.core.batch import Batch
from raytrain.core.blueprint import Blueprint
from raytrain.core.errors import InputError, RaytrainError
from raytrain.data.batches import Batches
from raytrain.data.sources import open_source
from raytrain.models.build import build_model, without_weights
from raytrain.parallel.tensor.plan import resolve_tensor_plan
from raytrain.planner.stages import Request, plan_pipeline


def outline_model(experiment: Experiment, data: DataSummary, layout: Degrees) -> Blueprint | None:
    """The model without its weights. None for a user's that cannot be built so, if nothing has to be known of it."""
    is_needed = layout.workers > layout.data or experiment.performance.activation_checkpointing != "none"
    with blaming(experiment, "model"):
        try:
            with without_weights():
                return build_model(experiment, data.vocab_size)
        except RaytrainError as error:
            if not isinstance(experiment.model, UserCode) or isinstance(error, InputError):
                raise
        # A user's factory may need real tensors. If it is simply at fault, this or the workers will say so.
        return (
            build_model(experiment, data.vocab_size)
            if is_needed or getattr(experiment.optimizer, "groups", None)
            else None
        )


def first_microbatch(experiment: Experiment, data: DataSummary, layout: Degrees, size: int) -> Batch:
    return Batches(open_source(experiment, data), experiment, ranks=layout.data).train(step=1).rows(0, size)


def spread_model(
    blueprint: Blueprint,
    experiment: Experiment,
    data: DataSummary,
    layout: Degrees,
    micro_batch_size: int,
    example: Callable[[], Batch],
) -> tuple[TensorSplit | None, Pipeline | None]:
    """How the tensor and pipeline axes divide the model."""
    parallel, recomputes = experiment.parallel, experiment.performance.activation_checkpointing != "none"
    with blaming(experiment, "performance.activation_checkpointing"):
        if recomputes and not blueprint.blocks:
            raise InputError(
                "the model has no blocks to recompute. Keep its layers in an nn.ModuleList or nn.Sequential."
            )

    tensor = pipeline = None
    if layout.tensor > 1:
        with blaming(experiment, "parallel.tensor_plan" if parallel.tensor_plan else "parallel.tensor"):
            sequence = parallel.sequence is True
            tensor = resolve_tensor_plan(
                blueprint,
                parallel.tensor_plan,
                layout.tensor,
                sequence=sequence,
                gathers_logits=experiment.reads_logits,
            )
    if layout.pipeline > 1:
        with blaming(experiment, "parallel.pipeline" if parallel.split == "auto" else "parallel.split"):
            pipeline = plan_pipeline(blueprint, _request(experiment, data, layout, micro_batch_size, tensor, example))
    return tensor, pipeline


def _request(
    experiment: Experiment,
    data: DataSummary,
    layout: Degrees,
    micro_batch_size: int,
    tensor: TensorSplit | None,
    example: Callable[[], Batch],
) -> Request:
    parallel = experiment.parallel
    return Request(
        workers=layout.pipeline,
        stages=stage_count(parallel, layout.pipeline),
        schedule=schedule_of(parallel),
        starts=None if parallel.split == "auto" else parallel.split,
        kept_whole=[*tensor.sequence_blocks, *tensor.styles] if tensor else [],
        microbatches=experiment.train.global_batch_size // layout.data // micro_batch_size,
        tokens=micro_batch_size * max(data.tokens_per_sample, 1),
        example=example,
    )
