"""What each rank does to evaluate, or to generate with, a trained model that is spread over a layout."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.config.plan import Plan
from raytrain.core.events import DriverLink, Generated, Metrics
from raytrain.engine.callbacks.evaluation import evaluate
from raytrain.engine.checkpoints.base_model import check_base, left_to_base
from raytrain.engine.objectives.losses import logits_of
from raytrain.engine.setup import set_up
from raytrain.engine.train_state import TrainState
from raytrain.inference.generation import Request
from raytrain.inference.trained import TrainedModel
from raytrain.models.generation import Continue
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.tensor.collectives import gather_features
from raytrain.runs.folder import RunFolder
from raytrain.tensors.batch import Probe

_LENGTHS_GROW_BY = 64
"""A pipeline traces the model anew for each length."""


def measure(trained: TrainedModel, plan: Plan, _run: RunFolder, link: DriverLink) -> None:
    state = _set_up(trained, plan, link)
    state.step = trained.checkpoint.step
    state.stepper.objective.restore(trained.checkpoint.location, is_own=False)
    state.link.send(Metrics(state.step, evaluate(state)))


def answer(trained: TrainedModel, request: Request, plan: Plan, _run: RunFolder, link: DriverLink) -> None:
    """All ranks get the same logits, and so draw the same tokens."""
    state = _set_up(trained, plan, link)
    begin = partial(_continuing, state.parallel_model, request.max_length)
    for number, token in enumerate(request.answered_by(state.model.eval(), begin=begin), start=1):
        state.link.send(Generated(token))
        link.advance(number)


def _set_up(trained: TrainedModel, plan: Plan, link: DriverLink) -> TrainState:
    state = set_up(plan, link, trained.outline(plan.experiment))
    if left_to_base(trained.checkpoint):
        check_base(trained.checkpoint, state.parallel_model.base_hashes)
    return state


def _continuing(model: ParallelModel, max_length: int, asked: Sequence[int] | None) -> Continue:
    """No keys and values are kept: each token takes a pass over all before it."""
    read: list[int] = []

    def row(tokens: Sequence[int]) -> Tensor:
        return torch.tensor([list(tokens)], device=model.mesh.device)

    def go_on(tokens: Sequence[int]) -> Tensor:
        read.extend(tokens)
        padded, found = row(read + [0] * min(-len(read) % _LENGTHS_GROW_BY, max_length - len(read))), []

        def keep(_number: int, output: Any) -> Tensor:
            last, split = logits_of(output, torch.zeros(()))[0, len(read) - 1], model.split_logits
            found.append((gather_features(last, split.axis, split.classes) if split else last).cpu())
            return torch.zeros(())

        if asked is None:
            model.forward([Probe(1, (padded,), {}, None)], keep)
        else:
            model.forward([Probe(1, (), {"input_ids": row(asked), "decoder_input_ids": padded}, None)], keep)
        return next(logits for own in model.mesh.world.gather(found) for logits in own)

    return go_on
