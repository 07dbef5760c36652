"""Whether the files compute what the trained model does."""

from typing import Any

import torch
from torch import Tensor, nn

from raytrain.core.errors import RaytrainError
from raytrain.engine.losses import logits_of
from raytrain.tools.trained import Trained

_TOLERANCE = 1e-3
"""Relative to the largest logit. Rounding in fp32 makes about 1e-6, and a wrong weight about 1."""
_LENGTH = 32


def probe(trained: Trained, model: Any) -> dict[str, Tensor]:
    generator, task = torch.Generator().manual_seed(0), trained.description.get("task")
    if task == "image_classification":
        side = size if isinstance(size := getattr(model.config, "image_size", 64), int) else size[0]
        return {
            "pixel_values": torch.randn(1, getattr(model.config, "num_channels", 3), side, side, generator=generator)
        }
    vocab_size = trained.built_in.vocab_size if trained.built_in else model.config.get_text_config().vocab_size
    assert vocab_size
    tokens = torch.randint(vocab_size, (1, min(_LENGTH, trained.description["max_length"])), generator=generator)
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if task == "seq2seq" else {})


@torch.no_grad()
def logits(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    return logits_of(model.eval()(**inputs), torch.zeros(()))


@torch.no_grad()
def round_weights(weights: Any, dtype: torch.dtype) -> None:
    for weight in weights:
        weight.copy_(weight.to(dtype))
        if not weight.isfinite().all():
            raise RaytrainError(f"The model has weights that are too large for {dtype}. Export it in another type.")


def difference(found: Tensor, expected: Tensor, what: str) -> float:
    largest = float((found - expected).abs().max())
    if not largest <= _TOLERANCE * max(float(expected.abs().max()), 1):
        raise RaytrainError(
            f"Nothing was exported: the logits of {what} differ from the trained model's by {largest:.3g}."
        )
    return largest
