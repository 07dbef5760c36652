"""Two stages of equal depth under PyTorch's 1F1B schedule."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn import functional as F

from benchmarks.peers.common import Setup, time_steps


class Stage(nn.Module):
    def __init__(self, layers: list[nn.Module], setup: Setup) -> None:
        super().__init__()
        self.layers, self.autocast = nn.Sequential(*layers), setup.autocast

    def forward(self, x: Tensor) -> Tensor:
        with self.autocast():
            return self.layers(x)


def loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def steps(setup: Setup) -> Iterator[None]:
    model, train, rank = setup.model(), setup.experiment.train, dist.get_rank()
    for block in model.blocks:
        block.forward = setup.compiled(block.forward)
    half = len(model.blocks) // 2
    own = Stage([*model.blocks[half:], model.norm, model.head] if rank else [model.embed, *model.blocks[:half]], setup)
    microbatches = train.global_batch_size // setup.experiment.parallel.micro_batch_size
    schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(own, rank, 2, setup.device), microbatches, loss)
    optimizer = torch.optim.AdamW(own.parameters(), setup.experiment.optimizer.lr, fused=True)
    for _ in range(train.max_steps):
        tokens = setup.tokens(train.global_batch_size)
        if rank:
            schedule.step(target=tokens[:, 1:], return_outputs=False)
        else:
            schedule.step(tokens[:, :-1].contiguous())
        squared = nn.utils.get_total_norm([weight.grad for weight in own.parameters()]).square()
        dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(own.parameters(), train.max_grad_norm, squared.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        yield


if __name__ == "__main__":
    time_steps(steps)
