"""Training and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def set_training_mode(model: nn.Module, *, dropout: bool) -> None:
    """Only evaluation mode switches off dropout in all its forms. Batch statistics then stay on by exception."""
    model.train(dropout)
    for module in model.modules():
        if isinstance(module, BatchNorm) and not dropout:
            module.train()
        if isinstance(module, nn.RNNBase) and not dropout:
            module.train().dropout = 0.0  # cuDNN has no backward pass in evaluation mode


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
