"""A pretrained model's revision, and its weights for a built-in model."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from raytrain.config.loader import blaming
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import BuiltIn, FromHub, Pretrained
from raytrain.core.digests import content_digests, digest_of
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository
from raytrain.core.storage import Location, cache_folder
from raytrain.core.text import first_line
from raytrain.models.conversion import architecture, their_place


def with_revision(experiment: Experiment) -> Experiment:
    """The experiment as it is run and stored: naming the very weights, so that every worker takes the same."""
    model = experiment.model
    if not isinstance(model, FromHub) or not model.pretrained:
        return experiment
    repository = Repository(model.pretrained, model.revision)
    with blaming(experiment, "model.pretrained"):
        repository.config()
        revision = _folder_digest(repository, experiment) if repository.is_folder else repository.commit()
    with blaming(experiment, "model.revision"):
        if repository.is_folder and model.revision not in (None, revision):
            raise InputError(f"the folder {repository.name} holds other weights now. Restore them, or remove this key.")
    return experiment.model_copy(update={"model": model.model_copy(update={"revision": revision})})


def _folder_digest(repository: Repository, experiment: Experiment) -> str:
    files = [
        file
        for pattern in ("config.json", "*.safetensors", "*.bin")
        for file in sorted(Path(repository.name).glob(pattern))
    ]
    cache = Location(str(cache_folder(Location(experiment.storage))))
    return digest_of(content_digests([Location(str(file)) for file in files], cache))


def built_in_for(section: Pretrained) -> BuiltIn:
    config = architecture(Repository(section.pretrained, section.revision).config())
    if section.type not in ("auto", config.type):
        raise InputError(f"{section.pretrained} is no {section.type}. Set model.type to {config.type}.")
    return config.model_copy(update={key: getattr(section, key) for key in ("dropout", "lora", "freeze")})


class PretrainedWeights:
    """The files are mapped into memory, so a rank reads only what it takes."""

    def __init__(self, section: Pretrained, config: BuiltIn) -> None:
        self._repository, self._config = Repository(section.pretrained, section.revision), config

    def check(self, shapes: dict[str, Size]) -> None:
        for name, shape in shapes.items():
            self(name, shape)
        head, embedding = self._stored("lm_head.weight"), self(next(iter(shapes)), next(iter(shapes.values())))
        if self._config.tie_embeddings and head is not None and not torch.equal(head[0], embedding[0]):
            raise InputError(
                "its configuration ties the head to the embedding, and its weights differ. Use `type: hf`."
            )

    def __call__(self, name: str, shape: Size) -> Tensor:
        module, _, attribute = name.rpartition(".")
        place = their_place(self._config, module)
        stored = self._stored(theirs := f"{place.module}.{attribute}")
        if stored is None or stored.ndim > 2 or place.ours(stored).shape != shape:
            raise InputError(f"{self._repository.name} has no `{theirs}` that fits its config.json. Use `type: hf`.")
        return place.ours(stored)

    def _stored(self, name: str) -> Tensor | None:
        """Some files name their tensors from within the model without its head."""
        found = next((spelling for spelling in (name, name.partition(".")[2]) if spelling in self._files), None)
        return self._files[found].get_tensor(found) if found else None

    @cached_property
    def _files(self) -> dict[str, Any]:
        from safetensors import SafetensorError, safe_open

        try:
            opened = [safe_open(file, "pt") for file in self._repository.weight_files()]
        except SafetensorError as error:
            raise InputError(f"the weights of {self._repository.name} are damaged: {first_line(error)}") from None
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - it is no mapping
