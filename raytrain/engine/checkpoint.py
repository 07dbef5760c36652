"""What a checkpoint holds. Everything is named after the unwrapped model's weights, with no trace of the layout.

The data position, the built-in schedules and dropout follow from the step, so they need no state.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raytrain.core.errors import InputError
from raytrain.core.events import CheckpointWritten
from raytrain.core.storage import Location
from raytrain.engine.tensor_files import read_tensors, stored_tensors, write_tensors
from raytrain.engine.training import Training
from raytrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_MODEL, _OPTIMIZER = "model.", "optimizer."


def save(training: Training, run: RunFolder, callbacks: Sequence[Any]) -> None:
    training.parallel_model.share_buffers()
    tensors = {_MODEL + name: tensor for name, tensor in training.parallel_model.state().items()}
    numbers: dict[str, Any] = {}
    for name, weight in training.parallel_model.parameters.items():
        for key, value in training.optimizer.state.get(weight, {}).items():
            (tensors if isinstance(value, Tensor) else numbers)[f"{_OPTIMIZER}{name}.{key}"] = value

    state = {
        "optimizer": {key: value for part in training.mesh.pipeline.gather(numbers) for key, value in part.items()},
        "optimizer_groups": [_plain_values(group) for group in training.optimizer.param_groups],
        "callbacks": {_label(item): item.state_dict() for item in callbacks if hasattr(item, "state_dict")},
    }
    try:
        state = json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The state of a callback or the optimizer cannot be saved: {error}. Use plain values."
        ) from None
    write_tensors(run.checkpoints.folder(training.step), tensors)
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
    training.schedule.advance(training.step)
    _restore_optimizer(training, folder, state)
    for callback in callbacks:
        if _label(callback) in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][_label(callback)])
    log.info("restored the checkpoint of step %d", training.step)


def read_weights(folder: Location, into: dict[str, Tensor]) -> None:
    read_tensors(folder, {_MODEL + name: tensor for name, tensor in into.items()})


def _restore_optimizer(training: Training, folder: Location, state: dict[str, Any]) -> None:
    """A fresh optimizer has no state to load into, so it is made from what the checkpoint lists."""
    weights, optimizer = training.parallel_model.parameters, training.optimizer

    def place(key: str) -> tuple[Tensor | None, str]:
        name, _, entry = key.removeprefix(_OPTIMIZER).rpartition(".")
        return weights.get(name) if key.startswith(_OPTIMIZER) else None, entry

    tensors = {}
    for key, stored in stored_tensors(folder).items():
        if (weight := place(key)[0]) is not None:
            dtype = stored.properties.dtype
            like_weight = stored.size == weight.shape
            tensors[key] = (
                torch.empty_like(weight, dtype=dtype) if like_weight else torch.empty(stored.size, dtype=dtype)
            )
    read_tensors(folder, tensors)
    for key, value in (tensors | state["optimizer"]).items():
        weight, entry = place(key)
        if weight is not None:
            optimizer.state[weight][entry] = value

    # Some optimizers keep running estimates among their settings. Other stages may have had other groups.
    if len(state["optimizer_groups"]) == len(optimizer.param_groups) and not training.plan.stages:
        for group, stored in zip(optimizer.param_groups, state["optimizer_groups"], strict=True):
            group.update(stored)
    optimizer.load_state_dict(optimizer.state_dict())  # moves each entry to the device where the optimizer wants it


def _plain_values(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if type(value) in (int, float)}


def _label(callback: object) -> str:
    return type(callback).__qualname__
