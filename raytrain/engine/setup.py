"""Setting one rank up for training: its data, its part of the model, and the checks before step 1."""

import logging
import threading
from dataclasses import replace

from raytrain.config.plan import Plan
from raytrain.core.errors import InputError
from raytrain.core.events import DriverLink, Event, WholeBatch
from raytrain.data.batches import Batches
from raytrain.data.context import ContextSlices
from raytrain.data.loading import Loader
from raytrain.data.packing import PaddingFree
from raytrain.data.sources import open_source
from raytrain.engine.independence.needs import meeting, whole_batch_needs
from raytrain.engine.model_checks import check_context, check_ignores_padding, check_trainable
from raytrain.engine.objectives.model_loss import check_model_loss
from raytrain.engine.post_training.choosing import objective_for
from raytrain.engine.step import Stepper
from raytrain.engine.train_state import TrainState
from raytrain.models.modes import set_training_mode
from raytrain.models.probe import with_probe_tried
from raytrain.parallel.build import parallelize
from raytrain.parallel.compiling import compile_model
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec

log = logging.getLogger(__name__)


def set_up(plan: Plan, link: DriverLink, spec: ModelSpec) -> TrainState:
    experiment = plan.experiment
    device = devices.current_device(plan.workers.gpu)
    devices.allow_tf32(device, experiment.performance.tf32)
    devices.choose_attention_kernel(device, plan.precision, plan.data.longest_sample)
    mesh = Mesh(plan.degrees, device, experiment.parallel.timeout_s)

    sending = threading.Lock()  # checkpoints are announced from their own thread

    def send_from_rank_0(event: Event) -> None:
        if mesh.world.rank == 0:
            with sending:
                link.send(event)

    source = open_source(experiment, plan.data)
    batches = Batches(source, experiment, mesh.data.rank, mesh.data.size)
    if (batches.train_samples, batches.val_samples) != (plan.data.train_samples, plan.data.val_samples):
        raise InputError("data: this worker's dataset differs in length from the driver's. Give all the same files.")
    if plan.data.is_stream and experiment.data.is_user_code:
        _check_streams_are_alike(Batches(source, experiment).train(step=1), mesh)
    check_trainable(spec.module)
    check_model_loss(spec, plan, lambda: batches.train(step=1))
    spec = with_probe_tried(spec, must_be_causal=bool(experiment.data.sequence_length))
    if experiment.performance.length_buckets:
        check_ignores_padding(spec, batches.train(step=1).rows(0, 1))
    set_training_mode(spec, dropout=plan.dropout)
    model = parallelize(spec, plan, mesh)
    needs = whole_batch_needs(plan, model, source)
    gathers = any(need.gathers_outputs for need in needs)
    if needs:
        plan = meeting(needs, plan)
        send_from_rank_0(WholeBatch(plan.micro_batch_size, gathers))
    objective = objective_for(plan, model, gathers=gathers)
    if not needs and objective.takes_packed_rows and _may_go_padding_free(plan, model):
        log.info("packing each step's samples, so that no padding is computed")
        batches.padding_free = PaddingFree(plan.microbatches, is_for_pipeline=plan.pipeline is not None)
    if mesh.context.size > 1:
        slices = ContextSlices(
            mesh.context.rank, mesh.context.size, plan.micro_batch_size, experiment.data.has_conversations
        )
        check_context(model, slices)
        batches.context = slices
    if plan.compile:
        compile_model(spec, plan, has_hooks_on_blocks=model.draws.is_active)
    log.info("holding %d parameters on %s", sum(held.chunk.tensor.numel() for held in model.weights.values()), device)

    return TrainState(
        plan=plan,
        parallel_model=model,
        loader=Loader(batches, device, plan.loader_processes),
        stepper=Stepper(plan, model, objective, send_from_rank_0),
        link=replace(link, send=send_from_rank_0),
        last_step=plan.steps,
    )


def _check_streams_are_alike(first: Batch, mesh: Mesh) -> None:
    sums = [tensor.double().nan_to_num().sum().item() for tensor in first.tensors()]
    if any(other != sums for other in mesh.world.gather(sums)):
        raise InputError(
            "data: the dataset gives each worker other samples. It must give all the same ones in the same order, "
            "and raytrain deals them out: remove any sharding by rank, and any generator without a seed."
        )


def _may_go_padding_free(plan: Plan, model: ParallelModel) -> bool:
    experiment, performance = plan.experiment, plan.experiment.performance
    wants_few_shapes = performance.length_buckets or (plan.compile and performance.dynamic_shapes == "none")
    is_possible = experiment.data.is_padded and model.spec.has_document_attention
    return is_possible and not model.draws.needs_rows and not wants_few_shapes
