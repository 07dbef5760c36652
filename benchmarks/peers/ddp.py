"""The loop that one would tune by hand: DDP, compiled with its loss, fused AdamW and clipping."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.peers.common import Setup, time_steps


class WithLoss(nn.Module):
    """Lets the compiler see the output layer and the loss together."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def steps(setup: Setup) -> Iterator[Tensor]:
    model, train = WithLoss(setup.model()), setup.experiment.train
    replicated = (
        nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if setup.workers > 1 else model
    )
    forward = setup.compiled(replicated)
    optimizer = torch.optim.AdamW(model.parameters(), setup.experiment.optimizer.lr, fused=True)
    for _ in range(train.max_steps):
        with setup.autocast():
            loss = forward(setup.tokens(train.global_batch_size // setup.workers))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


if __name__ == "__main__":
    time_steps(steps)
