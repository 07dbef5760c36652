"""What a checkpoint holds. Everything is named after the unwrapped model's weights, with no trace of the layout.

The data position, the built-in schedules and dropout follow from the step, so they need no state.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from raytrain.core.errors import InputError
from raytrain.core.events import CheckpointWritten
from raytrain.core.piece import Piece
from raytrain.core.storage import Location
from raytrain.engine.loss_scale import LossScale
from raytrain.engine.tensor_files import read_tensors, stored_tensors, write_tensors
from raytrain.engine.training import Training
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_MODEL, _OPTIMIZER = "model.", "optimizer."


def save(training: Training, run: RunFolder, callbacks: Sequence[Any]) -> None:
    training.parallel_model.share_buffers()
    pieces = {_MODEL + name: piece for name, piece in training.parallel_model.state().items()}
    numbers: dict[str, Any] = {}
    for name, target in training.updater.targets.items():
        weight = training.parallel_model.weights[name].piece
        for entry, value in training.optimizer.state.get(target, {}).items():
            key = f"{_OPTIMIZER}{name}.{entry}"
            if not isinstance(value, Tensor):
                numbers[key] = value
            else:
                pieces[key] = weight.holding(value) if value.shape == target.shape else Piece.all_of(value)

    state = {
        "optimizer": {key: value for part in training.mesh.pipeline.gather(numbers) for key, value in part.items()},
        "optimizer_groups": [_plain_values(group) for group in training.optimizer.param_groups],
        "loss_scale": training.loss_scale and asdict(training.loss_scale),
        "callbacks": {_label(item): item.state_dict() for item in callbacks if hasattr(item, "state_dict")},
    }
    try:
        state = json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The state of a callback or the optimizer cannot be saved: {error}. Use plain values."
        ) from None
    write_tensors(run.checkpoints.folder(training.step), pieces)
    training.send(CheckpointWritten(training.step, state))
    log.info("step %d: checkpoint written", training.step)


def restore(training: Training, run: RunFolder, callbacks: Sequence[Any]) -> None:
    """Go on from the run's last checkpoint, if it has one."""
    # Rank 0 decides, in case the ranks' views of the storage lag.
    steps = training.mesh.world.gather(run.checkpoints.steps() if training.rank == 0 else [])[0]
    if not steps:
        return
    training.step = steps[-1]
    folder, state = run.checkpoints.folder(training.step), run.checkpoints.state(training.step)

    read_weights(folder, training.parallel_model.state())
    training.updater.reload()
    if training.loss_scale and state["loss_scale"]:
        training.loss_scale = LossScale(**state["loss_scale"])
    training.schedule.advance(training.step)
    _restore_optimizer(training, folder, state)
    for callback in callbacks:
        if _label(callback) in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][_label(callback)])
    log.info("restored the checkpoint of step %d", training.step)


def read_weights(folder: Location, into: dict[str, Piece]) -> None:
    read_tensors(folder, {_MODEL + name: piece for name, piece in into.items()})


def _restore_optimizer(training: Training, folder: Location, state: dict[str, Any]) -> None:
    """A fresh optimizer has no state to load into, so it is made from what the checkpoint lists."""
    targets, optimizer = training.updater.targets, training.optimizer

    def own_entries(entries: dict[str, Any]) -> Iterator[tuple[str, str, str, Any]]:
        for key, value in entries.items():
            name, _, entry = key.removeprefix(_OPTIMIZER).rpartition(".")
            if key.startswith(_OPTIMIZER) and name in targets:
                yield key, name, entry, value

    pieces = {}
    for key, name, entry, stored in own_entries(stored_tensors(folder)):
        weight, dtype = training.parallel_model.weights[name].piece, stored.properties.dtype
        if stored.size == weight.whole:
            pieces[key] = weight.holding(torch.empty_like(targets[name], dtype=dtype))
        else:
            pieces[key] = Piece.all_of(torch.empty(stored.size, dtype=dtype))
        optimizer.state[targets[name]][entry] = pieces[key].tensor
    read_tensors(folder, pieces)
    for _, name, entry, value in own_entries(state["optimizer"]):
        optimizer.state[targets[name]][entry] = value

    # Some optimizers keep running estimates among their settings. Other stages may have had other groups.
    if len(state["optimizer_groups"]) == len(optimizer.param_groups) and not training.plan.pipeline:
        for group, stored in zip(optimizer.param_groups, state["optimizer_groups"], strict=True):
            group.update(stored)
    optimizer.load_state_dict(optimizer.state_dict())  # moves each entry to the device where the optimizer wants it


def _plain_values(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if type(value) in (int, float)}


def _label(callback: object) -> str:
    return type(callback).__qualname__
