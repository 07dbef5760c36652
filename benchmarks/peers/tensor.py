"""The blocks split by PyTorch's `parallelize_module`."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.peers.common import Setup, time_steps
from benchmarks.peers.ddp import WithLoss

COLUMNS, ROWS = ("attention.query", "attention.key", "attention.value", "mlp.up"), ("attention.out", "mlp.down")


def steps(setup: Setup) -> Iterator[None]:
    model, train = WithLoss(setup.model()), setup.experiment.train
    mesh = init_device_mesh(setup.device.type, (setup.workers,))
    for block in model.model.blocks:
        plan = {name: ColwiseParallel() for name in COLUMNS} | {name: RowwiseParallel() for name in ROWS}
        parallelize_module(block, mesh, plan)
        block.forward = setup.compiled(block.forward)
    split = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    whole = [weight for weight in model.parameters() if not isinstance(weight, DTensor)]
    optimizer = torch.optim.AdamW([{"params": split}, {"params": whole}], setup.experiment.optimizer.lr, fused=True)
    for _ in range(train.max_steps):
        with setup.autocast():
            loss = model(setup.tokens(train.global_batch_size))
        loss.backward()
        of_split, of_whole = (nn.utils.get_total_norm([weight.grad for weight in part]) for part in (split, whole))
        norm = of_split.full_tensor().hypot(of_whole)
        for part in (split, whole):
            nn.utils.clip_grads_with_norm_(part, train.max_grad_norm, norm)
        optimizer.step()
        optimizer.zero_grad()
        yield


if __name__ == "__main__":
    time_steps(steps)
