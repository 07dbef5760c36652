"""Applying a plan's parallelism to a model spec."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from raytrain.config.plan import Plan
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.parallel.activation_checkpointing import checkpointed_forward
from raytrain.parallel.batch_norm import synchronise
from raytrain.parallel.compiling import compiled
from raytrain.parallel.context import ContextParallel
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.executor import Executor, PlainExecutor, running
from raytrain.parallel.experts import ExpertParallel
from raytrain.parallel.float8 import float8_layers, float8_product
from raytrain.parallel.fused_head import FusedHead, exponentiate
from raytrain.parallel.gradients import GradientSum
from raytrain.parallel.linear import Multiply, Projection, base_of, multiply
from raytrain.parallel.mesh import ALONE, Mesh
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.pipeline.deferred import DeferredGradients
from raytrain.parallel.pipeline.executor import PipelineExecutor
from raytrain.parallel.pipeline.stages import StageModule, stage_runner
from raytrain.parallel.placement import Placement
from raytrain.parallel.routing import Routing
from raytrain.parallel.tensor.apply import TensorParallel
from raytrain.parallel.weights import HeldWeight
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import is_linear


def parallelize(spec: ModelSpec, plan: Plan, mesh: Mesh) -> ParallelModel:
    """Change the spec's module in place, from the inside out: layers, blocks, stages, replicas."""
    module, pipeline = spec.module, plan.pipeline
    stored = module.state_dict().keys()
    run = stage_runner(spec, pipeline, mesh.device) if pipeline else None
    deferred = DeferredGradients() if plan.layout.is_zero_bubble else None
    tensor = _split_layers(spec, plan, mesh, deferred)
    head = _fuse_head(spec, plan, tensor)
    _synchronise_batch_norms(spec, plan, mesh)
    draws = draws_for(spec, plan.experiment, mesh.device)
    experts, context = ExpertParallel(spec, mesh.expert), ContextParallel(module, mesh.context)
    routing = Routing(spec, mesh, ends_at_last_label=plan.experiment.data.ends_at_last_label) if spec.mixture else None
    _checkpoint_blocks(spec, plan)

    @contextmanager
    def setting(microbatch: Batch) -> Iterator[None]:
        context.has_slices = microbatch.is_slice
        watching = routing.watching(microbatch) if routing else nullcontext()
        with running(mesh.device, plan.precision, head, microbatch), draws.running(microbatch), watching:
            yield

    stages: list[StageModule] = []
    if pipeline and run:
        own = [index for index, stage in enumerate(pipeline.stages) if stage.rank == mesh.pipeline.rank]
        stages = [StageModule(index, pipeline, module, partial(run, draws), setting) for index in own]
    placement = Placement(spec, plan, mesh, tensor, experts)
    weights = placement.place(stages)

    executor = PipelineExecutor(stages, pipeline, mesh, deferred) if pipeline else PlainExecutor(spec, mesh, setting)
    return ParallelModel(
        spec,
        mesh,
        weights,
        stored_buffers=[name for name in placement.own if name not in weights and name in stored],
        tensors=placement.tensors,
        executor=executor,
        fsdp=placement.fsdp,
        gradient_sums=_gradient_sums(weights, placement, tensor, executor, mesh),
        split_logits=tensor.logits,
        fused_head=head,
        draws=draws,
        routing=routing,
        split_layers=tensor.columns,
    )


def _split_layers(spec: ModelSpec, plan: Plan, mesh: Mesh, deferred: DeferredGradients | None) -> TensorParallel:
    products: dict[nn.Module, Multiply] = {}
    if deferred and plan.layout.defers_gradients(is_compiled=plan.compile):
        products |= dict.fromkeys(filter(is_linear, spec.module.modules()), deferred.multiply)
    if plan.experiment.performance.float8:
        products |= dict.fromkeys(float8_layers(spec), float8_product(emulated=not plan.workers.gpu))
    for layer, product in products.items():
        layer.forward = Projection(layer, product)

    def product_of(layer: nn.Module) -> Multiply:
        return products.get(base_of(layer), multiply)

    tensor = TensorParallel(spec.module, plan.tensor, mesh.tensor)
    stage_starts = {stage.modules[0] for stage in plan.pipeline.stages if stage.modules} if plan.pipeline else set()
    experiment = plan.experiment
    branches = not experiment.train.exact_dropout
    tensor.apply(product_of, experiment.parallel.sequence_dim, [spec.chain], stage_starts, branches_generator=branches)
    return tensor


def _fuse_head(spec: ModelSpec, plan: Plan, tensor: TensorParallel) -> FusedHead | None:
    if (head := plan.fused_head) is None:
        return None
    # For a CPU the compiler makes a slower kernel than torch's own, and one that needs a second buffer.
    kernel = compiled(exponentiate, plan, sequence_dim=1) if plan.compile and plan.workers.gpu else None
    layer, split = spec.module.get_submodule(head.name), tensor.columns.get(head.name)
    return FusedHead(layer, split, kernel, scale=head.scale, cap=head.cap)


def _synchronise_batch_norms(spec: ModelSpec, plan: Plan, mesh: Mesh) -> None:
    for name in spec.batch_norms if plan.experiment.train.batch_statistics == "global" else ():
        synchronise(spec.module.get_submodule(name), mesh.data)


def draws_for(spec: ModelSpec, experiment: Experiment, device: torch.device) -> Draws:
    draws_elsewhere = not spec.draws_only_in_dropout or isinstance(experiment.loss, UserCode)
    return Draws(spec, device, seeds_generators=draws_elsewhere)


def _checkpoint_blocks(spec: ModelSpec, plan: Plan) -> None:
    activation_checkpointing = plan.layout.activation_checkpointing
    names = [name for name in spec.blocks if not plan.is_fused_head(name) and activation_checkpointing != "none"]
    for block in dict.fromkeys(map(spec.module.get_submodule, names)):
        block.forward = checkpointed_forward(block, activation_checkpointing)


def _gradient_sums(
    weights: dict[str, HeldWeight], placement: Placement, tensor: TensorParallel, executor: Executor, mesh: Mesh
) -> list[GradientSum]:
    """Tied weights go last, so that their copies end with the very same sum."""
    trained = {name: weight for name, weight in weights.items() if weight.parameter.requires_grad}
    unsharded = [] if executor.averages_unsharded_weights else [w for w in trained.values() if not w.is_sharded]
    of_experts = [weight for weight in trained.values() if weight.averaged_over is mesh.expert_copies]
    partial_weights = tensor.partial_weights()
    sums = [
        GradientSum(
            mesh.copies.all, [w for w in unsharded if w.averaged_over is mesh.copies], 1 / mesh.copies.all.size
        ),
        GradientSum(mesh.expert_copies.all, [w for w in of_experts if not w.is_sharded], 1 / mesh.copies.all.size),
        # An expert has had the tokens of its whole group, which FSDP does not know.
        GradientSum(ALONE, [weight for weight in of_experts if weight.is_sharded], 1 / mesh.expert.size),
        GradientSum(mesh.tensor, [weight for name, weight in trained.items() if name in partial_weights]),
    ]
    tied = defaultdict(list)
    for name, ranks in placement.ranks.items():
        if len(ranks) > 1:
            tied[ranks].append(name)
    for ranks, names in tied.items():
        if axis := mesh.across_stages(ranks):
            sums.append(GradientSum(axis, [trained[name] for name in names if name in trained]))
    return sums
