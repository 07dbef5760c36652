"""From an experiment's `optimizer` section to an optimizer."""

from typing import Any

import torch
from torch import nn

from raytrain.config.schema.base import UserCode
from raytrain.config.schema.learning import Adam, AdamW, Optimizer, Sgd
from raytrain.core import usercode
from raytrain.core.errors import InputError


def build_optimizer(config: Optimizer, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    trained = [weight for weight in weights if weight.requires_grad]
    if isinstance(config, UserCode):
        optimizer = usercode.call(config.type, config.args, trained)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"{config.type} returned a {type(optimizer).__name__}. Return a torch.optim.Optimizer.")
        return optimizer

    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trained if weight.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [weight for weight in trained if weight.ndim < 2], "weight_decay": 0.0},
    ]
    match config:
        case Sgd():
            return torch.optim.SGD(groups, config.lr, config.momentum, fused=True)
        case Adam() | AdamW():
            kind = torch.optim.AdamW if isinstance(config, AdamW) else torch.optim.Adam
            return kind(groups, config.lr, (config.betas[0], config.betas[1]), config.eps, fused=True)
