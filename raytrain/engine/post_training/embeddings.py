"""Learning embeddings, by a loss that compares all samples of the global batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.config.schema.loss import Contrastive
from raytrain.engine.objectives.losses import UNNAMED
from raytrain.engine.objectives.objective import Objective, Scores
from raytrain.engine.objectives.scoring import Term
from raytrain.engine.post_training import formulas
from raytrain.portable.pooling import pooled
from raytrain.tensors.batch import Batch


class Embeddings(Objective):
    """A user's loss takes the embeddings, as samples x texts x features, and which of those texts are present."""

    def features(self, output: Any, microbatch: Batch) -> tuple[Tensor, Tensor]:
        vectors = pooled(output, microbatch.kwargs["attention_mask"], self.description.get("pooling", "mean"))
        rows = microbatch.size, microbatch.rows_per_sample
        return vectors.unflatten(0, rows), microbatch.extras["present"].view(rows).long()

    def _score(self, output: tuple[Tensor, Tensor], scored: Batch) -> Scores:
        config, embeddings, present = self.experiment.loss, output[0], output[1].bool()
        if not isinstance(config, Contrastive):
            return Scores(self.scorer.losses(embeddings, present), {})
        scores = formulas.similarities(embeddings, present, config.temperature)
        own = torch.arange(len(scores), device=scores.device)
        losses = F.cross_entropy(scores, own, reduction="none")
        return Scores({UNNAMED: Term.each(losses)}, {"accuracy": Term.each(scores.argmax(1) == own)})
