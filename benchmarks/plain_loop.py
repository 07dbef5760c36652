"""The loop that one would write by hand: DDP, bf16, fused AdamW and clipping, around the same GPT.

Usage: torchrun --nproc-per-node 2 -m benchmarks.plain_loop WORKLOAD.yaml
"""

import os
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

import raytrain
from raytrain.models.gpt import GptModel

WARM_UP_STEPS = 10


class WithLoss(nn.Module):
    """Lets the compiler see the output layer and the loss together."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def steps(experiment: raytrain.Experiment, device: torch.device) -> Iterator[Tensor]:
    data = experiment.data
    model = WithLoss(GptModel(experiment.model, data.vocab_size, data.seq_len)).to(device)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.02)
    replicated = nn.parallel.DistributedDataParallel(model)
    forward = torch.compile(replicated) if experiment.performance.compile else replicated
    optimizer = torch.optim.AdamW(model.parameters(), experiment.optimizer.lr, fused=True)
    shape = (experiment.train.global_batch_size // dist.get_world_size(), data.seq_len + 1)

    for _ in range(experiment.train.max_steps):
        with torch.autocast(device.type, torch.bfloat16):
            loss = forward(torch.randint(data.vocab_size, shape, device=device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), experiment.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def main() -> None:
    experiment = raytrain.load(*sys.argv[1:])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for step, loss in enumerate(steps(experiment, device), start=1):
        if step == WARM_UP_STEPS:
            loss.item()
            start = time.perf_counter()
    loss.item()
    tokens = (step - WARM_UP_STEPS) * experiment.train.global_batch_size * experiment.data.seq_len
    if dist.get_rank() == 0:
        print(tokens / (time.perf_counter() - start))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
