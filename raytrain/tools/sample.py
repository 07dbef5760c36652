"""Letting a trained model write, from a checkpoint."""

from pathlib import Path

import torch

from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary
from raytrain.config.schema.experiment import Experiment
from raytrain.core.piece import Piece
from raytrain.data.corpus import Corpus
from raytrain.engine.checkpoints.contents import read_weights
from raytrain.models.build import build_model, max_length
from raytrain.runs.checkpoints import Checkpoint


class Sampler:
    """Made before training, so that a prompt that cannot be encoded does not fail after it."""

    def __init__(self, experiment: Experiment, data: DataSummary) -> None:
        assert experiment.sample and data.cache
        self._experiment, self._config = experiment, experiment.sample
        self._tokenizer = Corpus(Path(data.cache)).tokenizer
        with blaming(experiment, "sample.prompt"):
            self._prompt: list[int] = self._tokenizer.encode(self._config.prompt).tolist()

    @torch.no_grad()
    def write(self, checkpoint: Checkpoint) -> str:
        vocab_size, temperature = self._tokenizer.vocab_size, self._config.temperature
        model = build_model(self._experiment, vocab_size).whole(torch.device("cpu")).eval()
        weights = {name: Piece.all_of(weight) for name, weight in model.named_parameters()}
        read_weights(checkpoint.location, weights)

        generator = torch.Generator().manual_seed(self._experiment.seed)
        tokens = list(self._prompt)
        for _ in range(self._config.tokens):
            context = torch.tensor([tokens[-max_length(self._experiment) :]])
            logits = model(context)[0, -1, :vocab_size]
            if temperature:
                tokens.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
            else:
                tokens.append(int(logits.argmax()))
        return self._experiment.redact(self._tokenizer.decode(tokens))
