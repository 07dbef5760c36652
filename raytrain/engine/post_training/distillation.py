"""Knowledge distillation. The teacher's pass leaves only its last hidden states, and no logits."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.config.schema.loss import Distill
from raytrain.engine.objectives.losses import UNNAMED
from raytrain.engine.objectives.objective import Objective, Occasion, Scores
from raytrain.engine.objectives.scoring import Term, scorer_of
from raytrain.engine.post_training.policies import frozen_model
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.readings import divergence_from
from raytrain.parallel.teacher_head import TeacherHead
from raytrain.tensors.batch import Batch


class Distillation(Objective):
    def __init__(self, plan: Plan, model: ParallelModel) -> None:
        mesh, config = model.mesh, plan.experiment.loss
        assert isinstance(config, Distill) and plan.frozen and plan.frozen.head
        super().__init__(plan.experiment, plan.description, scorer_of(plan, model), model.draws, mesh.device, mesh.data)
        _, self._teacher = frozen_model(plan, mesh, fuses_head=False)
        self._head, self._temperature = TeacherHead(self._teacher, plan.frozen.head), config.temperature

    @property
    def takes_packed_rows(self) -> bool:
        return self._teacher.spec.has_document_attention

    @torch.no_grad()
    def prepare(self, microbatches: list[Batch], occasion: Occasion) -> list[Batch]:
        hidden = [torch.empty(0)] * len(microbatches)

        def keep(number: int, _output: object) -> Tensor:
            hidden[number] = self._head.hidden
            return torch.zeros(())

        self._teacher.forward(microbatches, keep)
        readings = (divergence_from(partial(self._head.logits, states), self._temperature) for states in hidden)
        return [replace(batch, reading=reading) for batch, reading in zip(microbatches, readings, strict=True)]

    def features(self, output: object, microbatch: Batch) -> Tensor:
        return self.scorer.read(output, microbatch)

    def _score(self, output: Tensor, scored: Batch) -> Scores:
        return Scores({UNNAMED: Term.over_labels(output.sum(), scored.target)}, {})
