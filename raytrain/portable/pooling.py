"""From a model's hidden states to one vector for each text."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def pooled(output: Any, mask: Tensor, mode: str) -> Tensor:
    """The padding is on the right. A user's model may have pooled already."""
    states = (output["last_hidden_state"] if isinstance(output, Mapping) else output).float()
    if states.ndim == 2:
        return states
    is_real = mask.bool()[..., None]
    if mode == "mean":
        return states.where(is_real, 0).sum(1) / is_real.sum(1)
    if mode == "max":
        return states.where(is_real, -torch.inf).amax(1)
    return states[:, 0] if mode == "cls" else states[torch.arange(len(states)), mask.sum(1) - 1]
