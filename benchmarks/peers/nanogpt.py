"""nanoGPT's recipe for a CPU as a plain fp32 loop on all cores. Prints the loss on the whole validation text.

Usage: python -m benchmarks.peers.nanogpt TEXT
"""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.schema.model import Gpt
from raytrain.models.gpt import GptModel

STEPS, WARM_UP, BATCH, LENGTH, PEAK_LR, LAST_LR = 2000, 100, 12, 64, 1e-3, 1e-4


def rate(done: int) -> float:
    if done < WARM_UP:
        return PEAK_LR * (done + 1) / WARM_UP
    return LAST_LR + (PEAK_LR - LAST_LR) * (1 + math.cos(math.pi * (done - WARM_UP) / (STEPS - WARM_UP))) / 2


def main() -> None:
    torch.manual_seed(0)
    alphabet, tokens = torch.tensor(list(Path(sys.argv[1]).read_bytes())).unique(return_inverse=True)
    train, val = tokens.tensor_split([int(0.9 * len(tokens))])
    model = GptModel(Gpt(layers=4, heads=4, hidden=128, bias=False), len(alphabet), LENGTH)
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    for name, weight in matrices.items():
        nn.init.normal_(weight, std=0.02 / math.sqrt(8) if name.endswith(("out.weight", "down.weight")) else 0.02)
    gains = {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0}
    optimizer = torch.optim.AdamW([{"params": matrices.values()}, gains], 1, (0.9, 0.99), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    def losses(rows: Tensor) -> Tensor:
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten(), reduction="none")

    windows = train.unfold(0, LENGTH + 1, 1)
    for _ in range(STEPS):
        losses(windows[torch.randint(len(windows), (BATCH,))]).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        print(torch.cat([losses(rows) for rows in val.unfold(0, LENGTH + 1, LENGTH).split(64)]).mean().item())


if __name__ == "__main__":
    main()
