"""What one rank trains with. Callbacks get this object."""

import logging
import threading
from dataclasses import dataclass, field, replace
from typing import SupportsFloat

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.errors import InputError
from raytrain.core.events import Event, Link
from raytrain.core.seeds import derive_seed
from raytrain.data.batches import Batches
from raytrain.data.buckets import Buckets
from raytrain.data.loading import Loader
from raytrain.data.sources import open_source
from raytrain.engine.clock import Clock
from raytrain.engine.guard import Guard
from raytrain.engine.loss_scale import LossScale
from raytrain.engine.objective import Objective, Tally
from raytrain.engine.replay import Replay
from raytrain.engine.schedules import Schedule, build_schedule
from raytrain.engine.update import Updater
from raytrain.engine.vetting import batch_statistics_caution, check_ignores_padding, check_trainable
from raytrain.models.build import build_model
from raytrain.models.modes import set_training_mode
from raytrain.parallel.build import parallelize
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    """Still on the device: only steps that report wait for it."""

    tally: Tally
    gradient_scale: Tensor
    grad_norm: Tensor
    lr: float = 0.0
    tokens: int = 0


@dataclass
class Training:
    plan: Plan
    mesh: Mesh
    parallel_model: ParallelModel
    loader: Loader
    objective: Objective
    updater: Updater
    schedule: Schedule
    loss_scale: LossScale | None
    guard: Guard
    link: Link
    """Its `send` reaches the driver from rank 0, and does nothing elsewhere."""
    buckets: Buckets
    replay: Replay[StepResult] | None
    last_step: int
    """With which the run has finished: `max_steps`, unless early stopping brings it forward."""
    clock: Clock = field(default_factory=Clock)

    step: int = 0
    """The step under way, or the last one done."""
    result: StepResult | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """What this step will record."""
    reports: bool = False
    """Whether this step records its loss and speed. Callbacks ask for it in `on_step_start`, on all ranks alike."""
    saves: bool = False
    """Whether this step ends with a checkpoint."""
    stops: bool = False
    """Whether training ends after this step, short of the last."""

    @property
    def model(self) -> nn.Module:
        return self.parallel_model.module

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.updater.optimizer

    @property
    def rank(self) -> int:
        return self.mesh.world.rank

    @property
    def max_steps(self) -> int:
        return self.plan.steps

    def log(self, metrics: dict[str, SupportsFloat]) -> None:
        """Record values at this step. Those of rank 0 count."""
        for name, value in metrics.items():
            self.metrics[str(name)] = float(value.detach() if isinstance(value, Tensor) else value)

    def begin_step(self, step: int) -> None:
        self.step, self.metrics, self.reports = step, {}, False
        devices.seed_generators(derive_seed(self.plan.experiment.seed, "callbacks", step), self.mesh.device)

    def is_due(self, every: int | None) -> bool:
        """Whether something that happens every so many steps, and after the last, happens now."""
        return self.step == self.max_steps or (every is not None and self.step % every == 0)


def set_up(plan: Plan, link: Link) -> Training:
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

    batches = Batches(open_source(experiment, plan.data), experiment, mesh.data.rank, mesh.data.size)
    if (batches.train_samples, batches.val_samples) != (plan.data.train_samples, plan.data.val_samples):
        raise InputError("data: this worker's dataset differs in length from the driver's. Give all the same files.")
    blueprint = build_model(experiment, plan.data.vocab_size)
    check_trainable(blueprint.module)
    if experiment.performance.length_buckets:
        check_ignores_padding(blueprint, batches.train(step=1).rows(0, 1))
    if caution := batch_statistics_caution(blueprint.module, plan):
        send_from_rank_0(caution)
    set_training_mode(blueprint.module, dropout=plan.dropout)
    model = parallelize(blueprint, plan, mesh)
    log.info("holding %d parameters on %s", sum(held.piece.tensor.numel() for held in model.weights.values()), device)

    updater = Updater(plan, model)
    may_skip = experiment.train.on_non_finite == "skip"
    return Training(
        plan=plan,
        mesh=mesh,
        parallel_model=model,
        loader=Loader(batches, device, plan.loader_processes),
        objective=Objective(plan, model),
        updater=updater,
        schedule=build_schedule(experiment.lr_scheduler, updater.optimizer, plan.steps),
        loss_scale=LossScale() if plan.precision == "fp16" else None,
        guard=Guard(model, send_from_rank_0, may_skip=may_skip, checks_late=devices.runs_ahead(device)),
        link=replace(link, send=send_from_rank_0),
        buckets=Buckets(experiment.performance.length_buckets, blueprint.description.get("max_length")),
        replay=Replay(weight.parameter for weight in model.weights.values()) if plan.cuda_graphs else None,
        last_step=plan.steps,
    )
