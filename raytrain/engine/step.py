"""One optimizer step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.core.events import Event
from raytrain.core.seeds import derive_seed
from raytrain.data.buckets import Buckets
from raytrain.engine.cuda_graphs import CudaGraph
from raytrain.engine.non_finite_guard import NonFiniteGuard
from raytrain.engine.objectives.accumulator import LossAccumulator
from raytrain.engine.objectives.objective import Objective, Occasion
from raytrain.engine.optim.loss_scale import LossScale
from raytrain.engine.optim.schedules import build_schedule
from raytrain.engine.optim.update import Updater
from raytrain.engine.shadow_weights import AVERAGE, ShadowWeights
from raytrain.engine.spike_guard import SpikeGuard
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.executor import Score
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.routing import Routing, RoutingTotals
from raytrain.storage.location import Location
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch
from raytrain.tensors.chunk import Chunk


@dataclass(frozen=True)
class StepResult:
    """Still on the device: only steps that report wait for it."""

    accumulator: LossAccumulator
    gradient_scale: Tensor
    grad_norm: Tensor
    routing: RoutingTotals | None = None
    lr: float = 0.0
    tokens: int = 0

    def metrics(self) -> dict[str, float]:
        """All ranks must ask."""
        metrics = {**self.accumulator.metrics(), "train/grad_norm": float(self.grad_norm)}
        return self.routing.with_metrics(metrics) if self.routing else metrics


class Stepper:
    """Takes a rank's optimizer steps, and holds their state: the optimizer, its schedule and the loss scale."""

    def __init__(self, plan: Plan, model: ParallelModel, objective: Objective, send: Callable[[Event], None]) -> None:
        experiment = plan.experiment
        self._plan, self._model, self.objective = plan, model, objective
        self.updater = Updater(plan, model)
        self.schedule = build_schedule(experiment.lr_scheduler, self.updater.optimizer, plan.steps)
        self.loss_scale = LossScale() if plan.precision == "fp16" else None
        may_skip, checks_late = experiment.train.on_non_finite == "skip", devices.runs_ahead(model.mesh.device)
        self.guard = NonFiniteGuard(model, send, may_skip=may_skip, checks_late=checks_late)
        self.spikes = SpikeGuard(experiment.train) if experiment.train.on_spike == "rollback" else None
        self.buckets = Buckets(experiment.performance.length_buckets, model.spec.description.get("max_length"))
        self._average = ShadowWeights(model, AVERAGE) if experiment.train.ema else None
        weights = (weight.parameter for weight in model.weights.values())
        self._cuda_graph: CudaGraph[StepResult] | None = CudaGraph(weights) if plan.cuda_graphs else None

    def compute_gradients(self, step: int, batch: Batch) -> StepResult:
        """The gradients are left short of `gradient_scale`, which clipping applies in the same pass as its own."""
        self._seed(step)
        self.guard.before_forward()
        passes, padded = partial(self._forward_and_backward, step), self.buckets.pad(batch)
        result = self._cuda_graph.run(passes, padded) if self._cuda_graph else passes(padded)
        lr = float(self.updater.optimizer.param_groups[0]["lr"])
        own_tokens = result.tokens if batch.rows_per_sample > 1 else batch.tokens()
        return replace(result, lr=lr, tokens=batch.unpadded_tokens or own_tokens * self._model.mesh.data.size)

    def update_weights(self, step: int, result: StepResult) -> None:
        if self.spikes:
            self.spikes.check(step, float(result.accumulator.loss))
        if self.guard.admits(step, result.accumulator.loss, result.grad_norm, self.loss_scale):
            limit = self._plan.experiment.train.max_grad_norm
            clipping = (limit / (result.grad_norm + 1e-6)).clamp(max=1) if limit else 1
            self._model.scale_gradients(result.gradient_scale * clipping)
            self.updater.step()
            if self._average:
                self._average.follow(self._plan.experiment.train.ema or 0)
        self.schedule.advance()

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Within this the model has the weights that are evaluated and exported."""
        return self._average.in_place_of_weights() if self._average else nullcontext()

    def extra_state(self) -> dict[str, Chunk]:
        """The tensors that a checkpoint holds besides the model's and the optimizer's."""
        return self.objective.state() | (self._average.state() if self._average else {})

    def restore_extra_state(self, folder: Location | None, *, is_own: bool) -> None:
        self.objective.restore(folder, is_own=is_own)
        if self._average:
            self._average.restore(folder)

    def _seed(self, step: int) -> None:
        mesh = self._model.mesh
        seed_step(
            self._plan.experiment.seed, step, self._model.draws, mesh.device, mesh.copies.all.rank, mesh.pipeline.rank
        )

    def _forward_and_backward(self, step: int, batch: Batch) -> StepResult:
        model, microbatches = self._model, batch.microbatches(self._plan.micro_batch_size)
        model.drop_gradients()  # the objective may need their room
        microbatches = self.objective.prepare(microbatches, Occasion("train", step, len(microbatches)))
        loss_scale = self.loss_scale.value if self.loss_scale else 1.0
        accumulator = LossAccumulator(self.objective, self._plan, model.mesh, microbatches, loss_scale)
        score: Score = accumulator.score
        if self.objective.gathers and (len(microbatches) > 1 or self._plan.pipeline):
            score = accumulator.with_cached_gradients(model)
            self._seed(step)  # the second pass must draw what the first did
        if routing := model.routing:
            score = self._balanced_score(routing, microbatches, accumulator, score) if routing.balance else score
            with routing.over_global_batch():
                model.forward_backward(microbatches, score)
        else:
            model.forward_backward(microbatches, score)
        scale = accumulator.close()
        totals, tokens = routing.totals() if routing else None, sum(map(Batch.tokens, microbatches))
        return StepResult(accumulator, scale, model.gradient_norm() * scale, totals, tokens=tokens)

    def _balanced_score(
        self, routing: Routing, microbatches: list[Batch], accumulator: LossAccumulator, score: Score
    ) -> Score:
        """The balance loss needs the whole global batch to have been routed before any backward pass.

        So a step of several microbatches, or a pipeline's, begins with a statistics pass.
        """

        def set_slopes() -> None:
            routing.set_slopes(self._model.mesh.copies.all.size / accumulator.close())

        def score_and_set_slopes(number: int, output: Any) -> Tensor:
            loss = score(number, output)
            set_slopes()
            return loss

        if len(microbatches) == 1 and not self._plan.pipeline:
            return score_and_set_slopes
        with torch.no_grad(), routing.over_global_batch():
            self._model.forward(microbatches, score)
        set_slopes()
        return score


def seed_step(seed: int, step: int, draws: Draws, device: torch.device, data_rank: int = 0, stage: int = 0) -> None:
    """Dropout follows from the step, so it needs no stored state, and nothing between the steps can disturb it."""
    draws.seed(seed, "train", step)
    # Without exact dropout, tensor-parallel ranks share a seed, and so the masks on the activations that they all hold.
    devices.seed_generators(derive_seed(seed, step, data_rank, stage), device)
