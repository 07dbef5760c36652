"""What a checkpoint holds: tensors, and a JSON state for all else.

No generator's state is among it. Each is seeded anew from the seed and the step, or the sample's position.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from raytrain.core.errors import InputError
from raytrain.core.piece import Piece
from raytrain.core.storage import Location
from raytrain.engine.checkpoints.tensor_files import read_tensors, stored_tensors
from raytrain.engine.guard import Skips
from raytrain.engine.loss_scale import LossScale
from raytrain.engine.training import Training
from raytrain.models.lora import is_adapter, unadapted

_MODEL, _OPTIMIZER = "model.", "optimizer."
_SET_BY_SCHEDULES = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "base_momentum", "max_momentum", "betas")
State = dict[str, Any]


def collect(training: Training, callbacks: Sequence[Any]) -> tuple[dict[str, Piece], State]:
    """This rank's tensors, still on their own memory, and the whole state."""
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

    stages = training.mesh.pipeline.gather((numbers, training.updater.group_changes()))
    state = {
        "step": training.step,
        "samples": training.loader.batches.position(training.step),
        "seed": training.plan.experiment.seed,
        "optimizer": {key: value for numbers, _ in stages for key, value in numbers.items()},
        "optimizer_groups": [group for _, groups in stages for group in groups],
        "schedule": training.schedule.state(),
        "loss_scale": training.loss_scale and asdict(training.loss_scale),
        "skips": asdict(training.guard.skips),
        "callbacks": {label: callback.state_dict() for label, callback in _with_state(callbacks)},
    }
    try:
        return pieces, json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        message = f"The state of a callback or the optimizer cannot be saved: {error}. Use plain values."
        raise InputError(message) from None


def read_weights(folder: Location, into: dict[str, Piece]) -> None:
    read_tensors(folder, {_MODEL + name: piece for name, piece in into.items()})


def restore_weights(training: Training, folder: Location, *, may_lack_adapters: bool = False) -> None:
    held = training.parallel_model.state()
    stored = {
        key.removeprefix(_MODEL): entry.size for key, entry in stored_tensors(folder).items() if key.startswith(_MODEL)
    }
    if may_lack_adapters and not any(map(is_adapter, stored)):
        held = {unadapted(name): piece for name, piece in held.items() if not is_adapter(name)}
    names = {name for stage in training.mesh.pipeline.gather(list(held)) for name in stage}
    misfits = [f"it lacks `{name}`" for name in sorted(names - stored.keys())]
    misfits += [f"the model has no `{name}`" for name in sorted(stored.keys() - names)]
    misfits += [
        f"its `{name}` has shape {list(stored[name])}, and the model's {list(piece.whole)}"
        for name, piece in held.items()
        if stored.get(name, piece.whole) != piece.whole
    ]
    if misfits:
        raise InputError(
            f"The checkpoint {folder} is of another model: {misfits[0]}. Use the model that it was made with."
        )
    read_weights(folder, held)
    training.updater.reload()


def restore_progress(
    training: Training, folder: Location, state: State, callbacks: Sequence[Any], *, same_settings: bool
) -> None:
    """All but the weights. Under other settings the new schedule is followed up to the step."""
    training.step = state["step"]
    training.loader.batches.seek(state["step"], state["samples"])
    if training.loss_scale and state["loss_scale"]:
        training.loss_scale = LossScale(**state["loss_scale"])
    training.guard.skips = Skips(**state["skips"])
    training.schedule.seek(state["step"], state["schedule"] if same_settings else None)
    training.updater.repeat_group_changes(state["optimizer_groups"], but=() if same_settings else _SET_BY_SCHEDULES)
    _restore_optimizer(training, folder, state["optimizer"])
    for label, callback in _with_state(callbacks):
        if label in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][label])


def _restore_optimizer(training: Training, folder: Location, numbers: dict[str, Any]) -> None:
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
    for _, name, entry, value in own_entries(numbers):
        optimizer.state[targets[name]][entry] = value
    optimizer.load_state_dict(optimizer.state_dict())  # moves each entry to the device where the optimizer wants it


def _with_state(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Labelled by class and not by place, since callbacks may be added and removed when a run resumes."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        if hasattr(callback, "state_dict"):
            seen[name := type(callback).__qualname__] += 1
            yield f"{name} {seen[name]}", callback
