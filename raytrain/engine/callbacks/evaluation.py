"""Evaluation on the validation set: every sample counts once."""

import math
from typing import Any

import torch
from torch import Tensor

from raytrain.core.errors import InputError
from raytrain.core.events import CONFUSION_MATRIX, GENERATIONS, Table
from raytrain.core.seeds import derive_seed
from raytrain.core.text import listed
from raytrain.engine.generation.decoding import Decoder, prompts_in
from raytrain.engine.generation.vocabulary import Vocabulary
from raytrain.engine.objectives.metrics import EvalMetrics
from raytrain.engine.objectives.objective import Occasion
from raytrain.engine.post_training.policies import Policy
from raytrain.engine.train_state import TrainState
from raytrain.models.modes import evaluation_mode
from raytrain.parallel.dropout.draws import Draws
from raytrain.tensors.batch import Batch, concatenated
from raytrain.tensors.devices import seed_generators

_TOKENS_TO_CONTINUE, _MOST_CLASSES_SHOWN = 32, 100


class Evaluation:
    def on_train_start(self, training: TrainState) -> None:
        is_at_start = training.plan.evaluates_at_start and training.step + 1 == training.plan.first_step
        if is_at_start or training.owes_evaluation:
            self._evaluate(training)

    def on_step_start(self, training: TrainState) -> None:
        training.reports |= self._is_due(training)

    def on_step_end(self, training: TrainState) -> None:
        if self._is_due(training):
            self._evaluate(training)

    def _is_due(self, training: TrainState) -> bool:
        return training.plan.data.val_samples > 0 and training.is_due(training.plan.experiment.eval.every)

    def _evaluate(self, training: TrainState) -> None:
        training.owes_evaluation = True
        with training.stepper.averaged_weights():
            training.metrics |= evaluate(training)
            if training.plan.experiment.generations:
                with training.clock.during("evaluation"):
                    training.link.send(_generations(training))
        training.owes_evaluation = False
        if (metric := training.plan.experiment.monitor.metric) not in training.metrics:
            recorded = listed(name for name in training.metrics if name.startswith("val/"))
            raise InputError(f"eval.monitor: this run records no {metric}. Use {recorded}.")


def evaluate(training: TrainState) -> dict[str, float]:
    model, mesh = training.parallel_model, training.mesh
    eval_metrics = EvalMetrics(training.stepper.objective)
    model.share_buffers()
    # Compiled code would be compiled anew for this mode, and again for the last, shorter batch.
    eagerly = torch.compiler.set_stance("force_eager")
    with training.clock.during("evaluation"), torch.no_grad(), evaluation_mode(training.model), eagerly:
        for number, batch in enumerate(training.loader.val()):
            seed_evaluation(training.plan.experiment.seed, number, model.draws, mesh.device, mesh.copies.all.rank)
            _measure(training, eval_metrics, number, batch)
            if training.step:  # the first step may take any time, as it compiles
                training.link.advance(training.step)
        metrics = eval_metrics.compute(mesh)
    if (matrix := eval_metrics.predictions.confusion_matrix()) is not None and len(matrix) <= _MOST_CLASSES_SHOWN:
        names = training.plan.data.head.get("labels") or list(map(str, range(len(matrix))))
        training.link.send(Table(training.step, CONFUSION_MATRIX, names, matrix.tolist()))
    return metrics


def _measure(training: TrainState, eval_metrics: EvalMetrics, number: int, batch: Batch) -> None:
    objective, size = training.stepper.objective, training.plan.micro_batch_size
    own, most, samples = training.loader.batches.val_share(number)
    counted = batch.microbatches(size) if own or objective.gathers else []
    # A rank with fewer samples still has to take part when the others gather its shards.
    idle = [batch.rows(0, 1)] * (math.ceil(most / size) - len(counted))
    microbatches = objective.prepare([*counted, *idle], Occasion("val", number, len(counted)))
    scored, kept = objective.scored(microbatches[: len(counted)], samples), []

    def score(place: int, output: Any) -> Tensor:
        if place < len(counted):
            kept.append(objective.features(output, microbatches[place]))
            if not objective.gathers:
                eval_metrics.update(kept.pop(), scored[place])
        return torch.zeros(())

    training.parallel_model.forward(microbatches, score)
    if kept:
        eval_metrics.update(concatenated(kept), scored[0])


def _generations(training: TrainState) -> Table:
    """The likeliest answers to the first validation prompts. Of plain text, the model goes on from the start."""
    plan, vocabulary = training.plan, Vocabulary.of(training.plan)
    batch, length = (
        training.loader.batches.first_val(plan.experiment.generations),
        plan.experiment.data.sequence_length or 0,
    )
    prompts = prompts_in(batch)
    if not plan.experiment.data.ends_at_last_label:
        prompts = batch.input_tensors()[0][:, : max(min(_TOKENS_TO_CONTINUE, length // 2), 1)].tolist()
    decoder = Decoder(Policy(training.parallel_model, training.stepper.objective.scorer), vocabulary.stops, length)
    groups = decoder.complete(prompts, range(len(prompts)), 1, plan.experiment.eval.max_new_tokens, temperature=0)
    rows = [
        [vocabulary.text(prompt), vocabulary.text(one.tokens)] for prompt, (one,) in zip(prompts, groups, strict=True)
    ]
    return Table(training.step, GENERATIONS, ["prompt", "completion"], rows)


def seed_evaluation(seed: int, number: int, draws: Draws, device: torch.device, data_rank: int = 0) -> None:
    """A model that draws in evaluation, such as a VAE, gets the same numbers for this batch each time."""
    draws.seed(seed, "val", number)
    seed_generators(derive_seed(seed, "val", number, data_rank), device)
