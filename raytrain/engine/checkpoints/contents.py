"""What a checkpoint holds: tensors, and a JSON state for all else.

No generator's state is among it. Each is seeded anew from the seed and the step, or the sample's position.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Size, Tensor

from raytrain.core.errors import InputError
from raytrain.engine.callbacks.early_stopping import EarlyStopping
from raytrain.engine.checkpoints.base_model import base_record, check_base, left_to_base
from raytrain.engine.checkpoints.outputs import record_output
from raytrain.engine.checkpoints.tensor_files import read_tensors, stored_tensors
from raytrain.engine.non_finite_guard import Skips
from raytrain.engine.optim.loss_scale import LossScale
from raytrain.engine.train_state import TrainState
from raytrain.models.lora import is_adapter, unadapted
from raytrain.runs.checkpoints import CheckpointFolder
from raytrain.storage.location import Location
from raytrain.tensors.chunk import Chunk

MODEL, _OPTIMIZER = "model.", "optimizer."
_SET_BY_SCHEDULES = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "base_momentum", "max_momentum", "betas")
_EARLY_STOPPING, _EARLY_STOPPING_BEFORE = "early stopping", "Patience 1"
"""The label of its state, and the one in older checkpoints."""
State = dict[str, Any]


def collect(training: TrainState, callbacks: Sequence[Any]) -> tuple[dict[str, Chunk], State]:
    """This rank's tensors, still on their own memory, and the whole state."""
    training.parallel_model.share_buffers()
    chunks = {MODEL + name: chunk for name, chunk in training.parallel_model.state().items()}
    with training.stepper.averaged_weights():
        chunks |= record_output(training)
    chunks |= training.stepper.extra_state()
    numbers: dict[str, Any] = {}
    for name, target in training.stepper.updater.targets.items():
        weight = training.parallel_model.weights[name].chunk
        for entry, value in training.optimizer.state.get(target, {}).items():
            key = f"{_OPTIMIZER}{name}.{entry}"
            if not isinstance(value, Tensor):
                numbers[key] = value
            else:
                chunks[key] = weight.holding(value) if value.shape == target.shape else Chunk.all_of(value)

    stages = training.mesh.pipeline.gather((numbers, training.stepper.updater.group_changes()))
    state = {
        "step": training.step,
        "samples": training.loader.batches.position(training.step),
        "cursors": training.loader.batches.cursors(training.step),
        "seed": training.plan.experiment.seed,
        "optimizer": {key: value for numbers, _ in stages for key, value in numbers.items()},
        "optimizer_groups": [group for _, groups in stages for group in groups],
        "schedule": training.stepper.schedule.state(),
        "loss_scale": training.stepper.loss_scale and asdict(training.stepper.loss_scale),
        "owes_evaluation": training.owes_evaluation,
        "skips": asdict(training.stepper.guard.skips),
        "recent_losses": list(training.stepper.spikes.losses) if training.stepper.spikes else [],
        "callbacks": {label: callback.state_dict() for label, callback in _with_state(callbacks)},
        **base_record(training.parallel_model, training.plan.experiment),
    }
    try:
        return chunks, json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        message = f"The state of a callback or the optimizer cannot be saved: {error}. Use plain values."
        raise InputError(message) from None


def stored_weights(folder: Location) -> dict[str, Size]:
    stored = stored_tensors(folder)
    return {key.removeprefix(MODEL): entry.size for key, entry in stored.items() if key.startswith(MODEL)}


def restore_weights(training: TrainState, checkpoint: CheckpointFolder, *, may_lack_adapters: bool = False) -> None:
    model, folder, of_base = training.parallel_model, checkpoint.location, left_to_base(checkpoint)
    held, stored = {name: chunk for name, chunk in model.state().items() if name not in of_base}, stored_weights(folder)
    hashes = model.base_hashes if of_base else {}
    if may_lack_adapters and not any(map(is_adapter, stored)):
        held = {unadapted(name): chunk for name, chunk in held.items() if not is_adapter(name)}
        held = {name: chunk for name, chunk in held.items() if name not in of_base}
        hashes = {unadapted(name): one for name, one in hashes.items()}
    names = {name for stage in training.mesh.pipeline.gather(list(held)) for name in stage}
    misfits = [f"it lacks `{name}`" for name in sorted(names - stored.keys())]
    misfits += [f"the model has no `{name}`" for name in sorted(stored.keys() - names)]
    misfits += [
        f"its `{name}` has shape {list(stored[name])}, and the model's {list(chunk.whole)}"
        for name, chunk in held.items()
        if stored.get(name, chunk.whole) != chunk.whole
    ]
    if misfits:
        raise InputError(
            f"The checkpoint {folder} is of another model: {misfits[0]}. Use the model that it was made with."
        )
    check_base(checkpoint, hashes)
    read_tensors(folder, {MODEL + name: chunk for name, chunk in held.items()})
    training.stepper.updater.reload()
    training.stepper.restore_extra_state(None, is_own=False)


def restore_progress(
    training: TrainState, folder: Location, state: State, callbacks: Sequence[Any], *, same_settings: bool
) -> None:
    """All but the weights. Under other settings the new schedule is followed up to the step."""
    training.step = state["step"]
    training.loader.batches.seek(state["step"], state["samples"], state.get("cursors", ()))
    if training.stepper.loss_scale and state["loss_scale"]:
        training.stepper.loss_scale = LossScale(**state["loss_scale"])
    training.stepper.guard.skips = Skips(**state["skips"])
    if training.stepper.spikes and same_settings:
        training.stepper.spikes.losses.extend(state.get("recent_losses", ()))
    training.stepper.schedule.seek(state["step"], state["schedule"] if same_settings else None)
    training.stepper.updater.repeat_group_changes(
        state["optimizer_groups"], but=() if same_settings else _SET_BY_SCHEDULES
    )
    _restore_optimizer(training, folder, state["optimizer"])
    training.stepper.restore_extra_state(folder, is_own=same_settings)
    training.owes_evaluation = same_settings and state.get("owes_evaluation", False)
    stored = state["callbacks"]
    if _EARLY_STOPPING not in stored and _EARLY_STOPPING_BEFORE in stored:
        stored = stored | {_EARLY_STOPPING: stored[_EARLY_STOPPING_BEFORE]}
    for label, callback in _with_state(callbacks):
        if label in stored:
            callback.load_state_dict(stored[label])


def _restore_optimizer(training: TrainState, folder: Location, numbers: dict[str, Any]) -> None:
    """A fresh optimizer has no state to load into, so it is made from what the checkpoint lists."""
    targets, optimizer = training.stepper.updater.targets, training.optimizer

    def own_entries(entries: dict[str, Any]) -> Iterator[tuple[str, str, str, Any]]:
        for key, value in entries.items():
            name, _, entry = key.removeprefix(_OPTIMIZER).rpartition(".")
            if key.startswith(_OPTIMIZER) and name in targets:
                yield key, name, entry, value

    chunks = {}
    for key, name, entry, stored in own_entries(stored_tensors(folder)):
        weight, dtype = training.parallel_model.weights[name].chunk, stored.properties.dtype
        if stored.size == weight.whole:
            chunks[key] = weight.holding(torch.empty_like(targets[name], dtype=dtype))
        else:
            chunks[key] = Chunk.all_of(torch.empty(stored.size, dtype=dtype))
        optimizer.state[targets[name]][entry] = chunks[key].tensor
    read_tensors(folder, chunks)
    for _, name, entry, value in own_entries(numbers):
        optimizer.state[targets[name]][entry] = value
    optimizer.load_state_dict(optimizer.state_dict())  # moves each entry to the device where the optimizer wants it


def _with_state(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Labelled by class and not by place, since callbacks may be added and removed when a run resumes."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        if isinstance(callback, EarlyStopping):  # users' classes have that name too
            yield _EARLY_STOPPING, callback
        elif hasattr(callback, "state_dict"):
            seen[name := type(callback).__qualname__] += 1
            yield f"{name} {seen[name]}", callback
