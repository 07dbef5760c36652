"""Spreading a blueprint over the mesh."""

from collections import defaultdict
from functools import partial

from raytrain.config.plan import Plan
from raytrain.core.blueprint import Blueprint
from raytrain.parallel.compiling import compile_model, compiled
from raytrain.parallel.executor import Executor, PlainExecutor, running
from raytrain.parallel.fused_head import FusedHead, exponentiate
from raytrain.parallel.gradients import GradientSum
from raytrain.parallel.linear import Multiply, Projection, is_linear, multiply
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.pipeline.deferred import DeferredGradients
from raytrain.parallel.pipeline.executor import PipelineExecutor
from raytrain.parallel.pipeline.stages import StageModule, stage_runner
from raytrain.parallel.placement import Placement
from raytrain.parallel.recompute import recomputing
from raytrain.parallel.tensor.apply import TensorParallel
from raytrain.parallel.weights import HeldWeight


def parallelize(blueprint: Blueprint, plan: Plan, mesh: Mesh) -> ParallelModel:
    """Change the blueprint's module in place, from the inside out: layers, blocks, stages, replicas."""
    module, pipeline = blueprint.module, plan.pipeline
    stored = module.state_dict().keys()
    run = stage_runner(blueprint, pipeline, mesh.device) if pipeline else None
    deferred = DeferredGradients() if plan.layout.is_zero_bubble else None
    tensor = _split_layers(blueprint, plan, mesh, deferred)
    head = _fuse_head(blueprint, plan, tensor)
    _wrap_blocks(blueprint, plan)

    setting = partial(running, mesh.device, plan.precision, head)
    stages: list[StageModule] = []
    if pipeline and run:
        own = [index for index, stage in enumerate(pipeline.stages) if stage.rank == mesh.pipeline.rank]
        stages = [StageModule(index, pipeline, module, run, setting) for index in own]
    placement = Placement(blueprint, pipeline, mesh, tensor)
    weights = placement.place(stages)

    executor = PipelineExecutor(stages, pipeline, mesh, deferred) if pipeline else PlainExecutor(module, mesh, setting)
    return ParallelModel(
        blueprint,
        mesh,
        weights,
        stored_buffers=[name for name in placement.own if name not in weights and name in stored],
        tensors=placement.tensors,
        executor=executor,
        sharding=placement.sharding,
        gradient_sums=_gradient_sums(weights, placement, tensor, executor, mesh),
        split_logits=tensor.logits,
        fused_head=head,
    )


def _split_layers(blueprint: Blueprint, plan: Plan, mesh: Mesh, deferred: DeferredGradients | None) -> TensorParallel:
    product: Multiply = multiply
    if deferred and plan.layout.defers_gradients(is_compiled=plan.compile):
        product = deferred.multiply
        for layer in filter(is_linear, blueprint.module.modules()):
            layer.forward = Projection(layer, product)
    tensor = TensorParallel(blueprint.module, plan.tensor, mesh.tensor)
    stage_starts = {stage.modules[0] for stage in plan.pipeline.stages if stage.modules} if plan.pipeline else set()
    tensor.apply(product, plan.experiment.parallel.sequence_dim, [blueprint.chain], stage_starts)
    return tensor


def _fuse_head(blueprint: Blueprint, plan: Plan, tensor: TensorParallel) -> FusedHead | None:
    if plan.fused_head is None:
        return None
    # For a CPU the compiler makes a slower kernel than torch's own, and one that needs a second buffer.
    kernel = compiled(exponentiate, plan, sequence_dim=1) if plan.compile and plan.workers.gpu else None
    return FusedHead(blueprint.module.get_submodule(plan.fused_head), tensor.columns.get(plan.fused_head), kernel)


def _wrap_blocks(blueprint: Blueprint, plan: Plan) -> None:
    recompute = plan.layout.recompute
    names = [name for name in blueprint.blocks if name != plan.fused_head and recompute != "none"]
    for block in dict.fromkeys(map(blueprint.module.get_submodule, names)):
        block.forward = recomputing(block, recompute)
    if plan.compile:
        compile_model(blueprint, plan)


def _gradient_sums(
    weights: dict[str, HeldWeight], placement: Placement, tensor: TensorParallel, executor: Executor, mesh: Mesh
) -> list[GradientSum]:
    """Tied weights go last, so that their copies end with the very same sum."""
    trained = {name: weight for name, weight in weights.items() if weight.parameter.requires_grad}
    unsharded = [] if executor.averages_unsharded_weights else [w for w in trained.values() if not w.is_sharded]
    partial_weights = tensor.partial_weights()
    sums = [
        GradientSum(mesh.data, unsharded, scale=1 / mesh.data.size),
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
