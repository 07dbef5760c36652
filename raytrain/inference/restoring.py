"""Giving a model a checkpoint's weights, and checking that it is then the model that was trained."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor, nn

from raytrain.core.errors import InputError, RaytrainError
from raytrain.engine.checkpoints.base_model import check_base, left_to_base
from raytrain.engine.checkpoints.contents import MODEL, stored_weights
from raytrain.engine.checkpoints.outputs import recorded_output
from raytrain.engine.checkpoints.tensor_files import metadata_of, read_tensors
from raytrain.engine.objectives.losses import logits_of
from raytrain.engine.shadow_weights import AVERAGE
from raytrain.runs.checkpoints import CheckpointFolder
from raytrain.storage.location import Location
from raytrain.tensors import devices
from raytrain.tensors.chunk import Chunk, Values
from raytrain.tensors.content_hash import content_hash, of_whole
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import ModuleTensors

TOLERANCE = 1e-3
"""Of logits, relative to the largest. Rounding in fp32 makes about 1e-6, and a wrong weight about 1."""


@torch.no_grad()
def with_weights_of(spec: ModelSpec, checkpoint: CheckpointFolder) -> ModelSpec:
    """Parameters on the meta device stay there, with the checkpoint's values as their initial ones."""
    folder, of_base = checkpoint.location, left_to_base(checkpoint)
    stored = stored_weights(folder)
    _untie_those_among(spec.module, set(stored))
    spec.fill_buffers()
    tensors, kept = ModuleTensors(spec.module), spec.module.state_dict().keys()
    own = {name: tensors[name] for name in tensors if name in kept and name not in of_base}
    if strangers := sorted(stored.keys() - own.keys()):
        raise InputError(f"The model no longer has `{strangers[0]}`, which {folder} holds. Restore its code.")
    metadata = metadata_of(folder)
    real = {_stored_name(name, metadata): Chunk.all_of(tensor) for name, tensor in own.items() if not tensor.is_meta}
    read_tensors(folder, real, metadata)
    if not spec.is_on_meta:
        return spec
    values = partial(_value, spec, folder, metadata, set(of_base))
    return replace(spec.without_base_for(stored), initial_value=values)


def check_whole_base(spec: ModelSpec, checkpoint: CheckpointFolder) -> None:
    """In one process, which reads it tensor by tensor."""
    tensors, names = ModuleTensors(spec.module), left_to_base(checkpoint).keys() & spec.stored_dtypes.keys()
    values = ((name, spec.initial(name, Chunk.all_of(tensors[name]))) for name in names)
    cpu = torch.device("cpu")
    check_base(checkpoint, {name: of_whole([content_hash(Chunk.all_of(value), cpu)]) for name, value in values})


@torch.no_grad()
def check_output(module: nn.Module, checkpoint: Location) -> None:
    """The module is in evaluation mode."""
    if not (recorded := recorded_output(checkpoint)):
        return
    device = next(module.parameters()).device
    with devices.tf32(device, allowed=False):
        output = module(**{name: tensor.to(device) for name, tensor in recorded.inputs.items()})
    found = logits_of(output, torch.zeros(())).cpu().nan_to_num(0, 0, 0)
    expected = recorded.logits.nan_to_num(0, 0, 0)
    # The median over the tokens, since rounding may send one of them to another expert.
    difference = float((found - expected).abs().amax(-1).median())
    if difference > TOLERANCE * max(float(expected.abs().max()), 1):
        raise RaytrainError(
            f"Built again from {checkpoint}, the model gives logits that differ by {difference:.3g} from those that "
            "its training recorded. Install the library versions that run.json names."
        )


@dataclass(frozen=True)
class _StoredWeight:
    folder: Location
    metadata: dcp.Metadata
    name: str
    shape: Size

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        values = torch.empty([one.stop - one.start for one in part])
        chunk = Chunk(values, tuple(one.start for one in part), self.shape)
        read_tensors(self.folder, {_stored_name(self.name, self.metadata): chunk}, self.metadata)
        return values


def _stored_name(name: str, metadata: dcp.Metadata) -> str:
    """Under `train.ema` the average stands for the weight."""
    return AVERAGE + name if AVERAGE + name in metadata.state_dict_metadata else MODEL + name


def _value(
    spec: ModelSpec, folder: Location, metadata: dcp.Metadata, of_base: set[str], name: str, shape: Size
) -> Values:
    assert spec.initial_value
    return spec.initial_value(name, shape) if name in of_base else _StoredWeight(folder, metadata, name, shape)


def _untie_those_among(module: nn.Module, stored: set[str]) -> None:
    """A tied weight is stored under its first name alone. transformers unties those that differ in a model's files."""
    tensors = ModuleTensors(module)
    for _, *aliases in tensors.aliases.values():
        for alias in stored.intersection(aliases):
            tensors.untie(alias)
