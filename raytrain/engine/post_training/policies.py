"""Log-probabilities of answers under the trained model, and under the reference that it is to stay close to."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.data.shared_prompts import with_shared_prompts
from raytrain.engine.objectives.objective import Objective
from raytrain.engine.objectives.scoring import Scorer, scorer_of
from raytrain.engine.shadow_weights import REFERENCE, ShadowWeights
from raytrain.models.build import frozen_model_for
from raytrain.parallel import readings
from raytrain.parallel.build import parallelize
from raytrain.parallel.mesh import Mesh
from raytrain.parallel.model import ParallelModel
from raytrain.storage.location import Location
from raytrain.tensors.batch import IGNORE, Batch
from raytrain.tensors.chunk import Chunk


@dataclass(frozen=True)
class Policy:
    model: ParallelModel
    scorer: Scorer
    stand_in: ShadowWeights | None = None
    """The weights that it runs with, if not the model's own."""

    @torch.no_grad()
    def read(self, microbatches: Sequence[Batch]) -> list[Tensor]:
        """Each one's reading. Only a pipeline's last stage gets any."""
        found = []

        def keep(number: int, output: object) -> Tensor:
            found.append(self.scorer.read(output, microbatches[number]))
            return torch.zeros(())

        with self.stand_in.in_place_of_weights() if self.stand_in else nullcontext():
            self.model.forward(microbatches, keep)
        return found


def frozen_model(plan: Plan, mesh: Mesh, *, fuses_head: bool) -> tuple[Plan, ParallelModel]:
    """The teacher or the reference, in its stored type and on the trained model's mesh."""
    assert plan.frozen
    spec, cuts = frozen_model_for(plan.experiment), plan.frozen
    spec.module.eval()
    layout = replace(plan.layout, activation_checkpointing="none")
    plan = replace(plan, experiment=plan.experiment.with_frozen_model(), layout=layout, compile=False, start=None)
    plan = replace(plan, tensor=cuts.tensor, pipeline=cuts.pipeline, fused_head=cuts.head if fuses_head else None)
    model = parallelize(spec, plan, mesh)
    model.draws.release()
    return plan, model


def by_row(values: Tensor, microbatch: Batch) -> Tensor:
    """The labelled tokens' values at their places in the rows, as those were before any packing."""
    is_labelled = microbatch.extras["is_labelled"]
    return values.new_zeros(is_labelled.shape).masked_scatter(is_labelled, values)


class LogProbObjective(Objective):
    """One whose features are the log-probabilities of the labelled tokens."""

    def __init__(self, plan: Plan, model: ParallelModel) -> None:
        mesh, loss = model.mesh, plan.experiment.loss
        super().__init__(plan.experiment, plan.description, scorer_of(plan, model), model.draws, mesh.device, mesh.data)
        self.mesh, self.policy, self._has_pipeline = mesh, Policy(model, self.scorer), plan.pipeline is not None
        self.reference: Policy | None = None
        if loss.frozen_model:
            its_plan, frozen = frozen_model(plan, mesh, fuses_head=plan.fused_head is not None)
            self.reference = Policy(frozen, scorer_of(its_plan, frozen))
        elif loss.keeps_initial_weights:
            initial = ShadowWeights(model, REFERENCE, None if plan.start else model.spec.stored_dtypes)
            self.reference = replace(self.policy, stand_in=initial)
        # A router's statistics would count a shared prompt once.
        specs = [policy.model.spec for policy in (self.policy, self.reference) if policy]
        self._shares_prompts = all(spec.has_document_attention for spec in specs) and not (
            model.routing and model.routing.balance
        )

    def features(self, output: object, microbatch: Batch) -> Tensor:
        return self.scorer.read(output, microbatch)

    def state(self) -> dict[str, Chunk]:
        return self.reference.stand_in.state() if self.reference and self.reference.stand_in else {}

    def restore(self, folder: Location | None, *, is_own: bool) -> None:
        if self.reference and self.reference.stand_in:
            self.reference.stand_in.restore(folder)

    def asking_for_log_probs(self, microbatches: Sequence[Batch], temperature: float = 1.0) -> list[Batch]:
        marked = [with_extras(batch, is_labelled=batch.target != IGNORE) for batch in microbatches]
        packed = with_shared_prompts(marked, of_one_shape=self._has_pipeline) if self._shares_prompts else marked
        return [replace(batch, reading=readings.log_probs(batch.target, temperature)) for batch in packed]


def with_extras(batch: Batch, **extras: object) -> Batch:
    return replace(batch, extras=batch.extras | extras)
