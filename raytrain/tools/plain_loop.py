"""An experiment's first steps in one process, on the whole global batch, with none of the parallel code."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.batch import IGNORE, has_labels
from raytrain.core.errors import InputError
from raytrain.data.batches import Batches
from raytrain.data.sources import open_source
from raytrain.engine.losses import build_loss
from raytrain.engine.optimizers import build_optimizer
from raytrain.engine.schedules import build_schedule
from raytrain.models.build import build_model
from raytrain.models.modes import set_training_mode


@dataclass
class Trajectory:
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Those of the first step, before clipping."""
    initial: dict[str, Tensor] = field(default_factory=dict)
    final: dict[str, Tensor] = field(default_factory=dict)


def train_plainly(plan: Plan, steps: int, nudge: float = 0.0) -> Trajectory:
    """`nudge` changes each initial weight by about that fraction of itself."""
    experiment, trajectory = plan.experiment, Trajectory()
    device = devices.current_device(plan.workers.gpu and devices.count_gpus() > 0)
    devices.allow_tf32(device, allowed=False)
    blueprint = build_model(experiment, plan.data.vocab_size)
    model = blueprint.whole(device)
    set_training_mode(model, dropout=False)
    for weight in model.parameters() if nudge else ():
        weight.data.mul_(1 + nudge * torch.randn_like(weight))

    batches = Batches(open_source(experiment, plan.data), experiment)
    loss_function = build_loss(experiment.loss, device)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = build_optimizer(experiment.optimizer, trained, model)
    schedule = build_schedule(experiment.lr_scheduler, optimizer, plan.steps)
    trajectory.initial = _on_host(dict(model.named_parameters()))

    for step in range(1, steps + 1):
        batch = blueprint.adapt(batches.train(step).to(device))
        optimizer.zero_grad()
        drawn_before = devices.generator_state(device)
        terms = loss_function(model(*batch.args, **batch.kwargs), batch.target)
        if devices.generator_state(device) != drawn_before:
            raise InputError(
                "The model or the loss draws random numbers even in evaluation mode, so layouts cannot be compared. "
                "Draw them in the dataset, where they follow from the sample's position."
            )
        loss = torch.stack([_mean(values, batch.target) for values in terms.values()]).sum()
        loss.backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        if step == 1:
            trajectory.gradients = _on_host(gradients)
        norm = torch.stack([gradient.norm(dtype=torch.float64) for gradient in gradients.values()]).norm()
        if limit := experiment.train.max_grad_norm:
            nn.utils.clip_grads_with_norm_(model.parameters(), limit, norm.float())
        optimizer.step()
        schedule.advance()
        trajectory.losses.append(loss.item())
        trajectory.norms.append(norm.item())
    trajectory.final = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
    return trajectory


def _mean(values: Tensor, target: Any) -> Tensor:
    if has_labels(target) and values.numel() == target.numel():
        values = values.flatten()[target.flatten() != IGNORE]
    return values.sum() / max(values.numel(), 1)


def _on_host(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
