"""An experiment's first steps in one process, on the whole global batch, with none of the parallel code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.core.errors import InputError
from raytrain.data.batches import Batches
from raytrain.data.samples import SampleSource
from raytrain.data.sources import open_source
from raytrain.engine.independence.exact_dropout import calibrate
from raytrain.engine.independence.trial import TrialPass, TrialSamples
from raytrain.engine.optim.optimizers import build_optimizer
from raytrain.engine.optim.schedules import build_schedule
from raytrain.engine.step import seed_step
from raytrain.models.build import model_for
from raytrain.models.modes import set_training_mode
from raytrain.parallel.build import draws_for
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.dropout.positions import LOSS
from raytrain.parallel.mesh import ALONE
from raytrain.tensors import devices
from raytrain.tensors.model_spec import ModelSpec
from raytrain.verification.plain_losses import PlainLosses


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
    spec = model_for(experiment, plan.data)
    model, balance = spec.whole(device, compact=True), spec.mixture and spec.mixture.balance
    set_training_mode(spec, dropout=plan.dropout)
    own = {name: weight for name, weight in model.named_parameters() if name not in spec.frozen_base}
    for weight in own.values() if nudge else ():
        weight.data.mul_(1 + nudge * torch.randn_like(weight))

    source = open_source(experiment, plan.data)
    batches, draws = Batches(source, experiment), _exact_dropout(plan, spec, source, device)
    losses = PlainLosses(plan, spec, device)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = build_optimizer(experiment.optimizer, trained, model)
    schedule = build_schedule(experiment.lr_scheduler, optimizer, plan.steps)
    trajectory.initial = _on_host(own)

    router_logits = _recorded(model, balance.routers if balance else {})
    for step in range(1, steps + 1):
        batch = spec.adapt(losses.prepare(step, batches.train(step).to(device)))
        optimizer.zero_grad()
        router_logits.clear()
        seed_step(experiment.seed, step, draws, device)
        drawn_before = devices.generator_state(device)
        with draws.running(batch):
            output = model(*batch.args, **batch.kwargs)
        with draws.running(batch, LOSS):
            loss = losses.mean(output, batch)
        if not plan.dropout and devices.generator_state(device) != drawn_before:
            raise InputError(
                "The model or the loss draws random numbers even in evaluation mode, so layouts cannot be compared. "
                "Leave train.exact_dropout on, or draw them in the dataset, where they follow from the sample."
            )
        if balance:
            real = batch.real_tokens(ends_at_last_label=experiment.data.ends_at_last_label)
            loss = loss + balance.of_layers(router_logits, real)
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
    trajectory.final = {name: weight.detach().cpu() for name, weight in own.items()}
    return trajectory


def _exact_dropout(plan: Plan, spec: ModelSpec, source: SampleSource, device: torch.device) -> Draws:
    """The masks are the run's own formula, here on the whole batch and the whole model."""
    draws = draws_for(spec, plan.experiment, device)
    if plan.experiment.train.exact_dropout:
        plan = replace(plan, layout=replace(plan.layout, activation_checkpointing="none"))
        trial = TrialPass.of_plain_model(plan, spec, draws, device)
        calibrate(plan, trial, TrialSamples.of(plan, source, trial), ALONE, ALONE)
    return draws


def _recorded(model: nn.Module, routers: Mapping[str, int]) -> list[Tensor]:
    """A list to which the routers add their logits."""
    logits: list[Tensor] = []

    def record(place: int, _router: nn.Module, _args: Any, output: Any) -> None:
        logits.append(output[place] if isinstance(output, tuple) else output)

    for name, place in routers.items():
        model.get_submodule(name).register_forward_hook(partial(record, place))
    return logits


def _on_host(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
