"""Finding the checkpoint to go on from."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from raytrain.config.plan import Plan, Start
from raytrain.core.errors import RaytrainError
from raytrain.core.events import WarningEvent
from raytrain.engine.checkpoints.contents import restore_progress, restore_weights, stored_weights
from raytrain.engine.train_state import TrainState
from raytrain.models.build import model_for
from raytrain.models.lora import unadapted
from raytrain.runs.checkpoints import CheckpointFolder
from raytrain.runs.folder import RunFolder
from raytrain.runs.start import source_of
from raytrain.tensors.model_spec import ModelSpec

log = logging.getLogger(__name__)


def model_to_resume(plan: Plan, run: RunFolder) -> ModelSpec:
    """A checkpoint may hold frozen weights, as of a full fine-tune that adapters start from. Those then count."""
    spec = model_for(plan.experiment, plan.data)
    if not spec.frozen_base:
        return spec
    stored = [_weights_to_be_read(plan, run) if dist.get_rank() == 0 else set()]
    dist.broadcast_object_list(stored, src=0)
    return spec.without_base_for({name for name in spec.frozen_base if {name, unadapted(name)} & stored[0]})


def _weights_to_be_read(plan: Plan, run: RunFolder) -> set[str]:
    """All checkpoints of a run hold the same ones. `resume` reports damage."""
    checkpoints = [run.checkpoints.at(step) for step in reversed(run.expected_checkpoints())]
    if plan.start and not checkpoints:
        checkpoints = [source_of(plan.start, plan.experiment).checkpoints.at(plan.start.step)]
    for checkpoint in checkpoints:
        with suppress(RaytrainError):
            return set(stored_weights(checkpoint.location))
    return set()


def resume(training: TrainState, run: RunFolder, callbacks: Sequence[Any]) -> None:
    """Take the run's last good checkpoint. Before it has had one, take the one that it starts from, if any."""
    # Rank 0 decides, in case the ranks' views of the storage lag.
    own = (run.expected_checkpoints(), run.info().get("rollbacks", [])) if training.rank == 0 else ([], [])
    steps, rollbacks = training.mesh.world.gather(own)[0]
    training.loader.batches.skips = [(one["step"], one["skipped_batches"]) for one in rollbacks]
    if steps:
        _take_last_good(training, [run.checkpoints.at(step) for step in reversed(steps)], callbacks)
    elif training.plan.start:
        _take_start(training, training.plan.start, callbacks)


def _take_last_good(training: TrainState, newest_first: list[CheckpointFolder], callbacks: Sequence[Any]) -> None:
    damaged: dict[CheckpointFolder, str] = {}
    for checkpoint in newest_first:
        if not (damage := _damage(training, checkpoint)):
            break
        damaged[checkpoint] = damage
    else:
        faults = "".join(f"\n  {checkpoint.location}: {damage}" for checkpoint, damage in damaged.items())
        raise RaytrainError(f"No checkpoint of this run is whole:{faults}\nRestore one, or start over with --fresh.")

    restore_weights(training, checkpoint)
    restore_progress(
        training,
        checkpoint.location,
        checkpoint.state(),
        callbacks,
        same_settings=checkpoint.step != training.plan.phase.start,
    )
    log.info("restored the checkpoint of step %d", checkpoint.step)
    for other, damage in damaged.items() if training.rank == 0 else ():
        text = f"The checkpoint of step {other.step:,} is damaged ({damage}). Going back to step {checkpoint.step:,}."
        log.warning("%s", text)
        training.link.send(WarningEvent(text))
        other.remove()  # its steps are taken again


def _take_start(training: TrainState, start: Start, callbacks: Sequence[Any]) -> None:
    checkpoint = source_of(start, training.plan.experiment).checkpoints.at(start.step)
    damage = _damage(training, checkpoint)
    if damage or checkpoint.manifest()["digest"] != start.digest:
        raise RaytrainError(
            f"The checkpoint {checkpoint.location} cannot be started from: {damage or 'it has been replaced'}. "
            "Name another, as in --from RUN@STEP."
        )
    restore_weights(training, checkpoint, may_lack_adapters=start.weights_only)
    if not start.weights_only:
        restore_progress(training, checkpoint.location, checkpoint.state(), callbacks, same_settings=False)
    log.info("started from %s", checkpoint.location)


def _damage(training: TrainState, checkpoint: CheckpointFolder) -> str | None:
    """The ranks share the reading out, and all get the answer."""
    world = training.mesh.world
    return next(filter(None, world.gather(checkpoint.damage(world.rank, of=world.size))), None)
