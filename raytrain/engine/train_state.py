"""The train state of one rank: where the run stands, and the parts that it is made of. Callbacks get this object."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, SupportsFloat

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.core.events import DriverLink
from raytrain.core.seeds import derive_seed
from raytrain.data.loading import Loader
from raytrain.engine.clock import Clock
from raytrain.engine.step import Stepper, StepResult
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel
from raytrain.tensors import devices


@dataclass
class TrainState:
    plan: Plan
    parallel_model: ParallelModel
    loader: Loader
    stepper: Stepper
    link: DriverLink
    """Its `send` reaches the driver from rank 0, and does nothing elsewhere."""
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

    owes_evaluation: bool = False
    """Whether this step's evaluation has begun, and not ended."""

    @property
    def mesh(self) -> Mesh:
        return self.parallel_model.mesh

    @property
    def model(self) -> nn.Module:
        return self.parallel_model.module

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.stepper.updater.optimizer

    @property
    def rank(self) -> int:
        return self.mesh.world.rank

    @property
    def max_steps(self) -> int:
        return self.plan.steps

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record values at this step. Those of rank 0 count."""
        for name, value in metrics.items():
            self.metrics[str(name)] = float(value.detach() if isinstance(value, Tensor) else value)

    def begin_step(self, step: int) -> None:
        self.step, self.metrics, self.reports = step, {}, False
        devices.seed_generators(derive_seed(self.plan.experiment.seed, "callbacks", step), self.mesh.device)

    def is_due(self, every: int | Literal["epoch"] | None) -> bool:
        """Whether something that happens every so many steps, and after the last, happens now."""
        if self.step == self.max_steps or every is None:
            return self.step == self.max_steps
        return self.loader.batches.ends_epoch(self.step) if every == "epoch" else self.step % every == 0
