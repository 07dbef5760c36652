"""A pretrained model's revision, and its weights for a built-in model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor

from raytrain.config.loader import blaming
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import BuiltIn, FromHub, Gpt, HuggingFace, Pretrained
from raytrain.core.errors import InputError
from raytrain.core.hub import ADAPTER_CONFIG, TOKEN_KEYS, Repository
from raytrain.models.conversion import architecture, their_place
from raytrain.models.meta_device import is_outlining
from raytrain.models.weight_files import WeightFiles, files_for_plan, lacks_only_rows, stated_dtype, with_new_rows
from raytrain.storage.digests import content_digests, digest_of
from raytrain.storage.location import Location, cache_folder

_HEAD = "lm_head.weight"


def with_revision(experiment: Experiment) -> Experiment:
    """The experiment as it is run and stored: naming the very weights, so that every worker takes the same."""
    model = experiment.model
    if isinstance(model, FromHub) and model.pretrained:
        repository = Repository(model.pretrained, model.revision)
        with blaming(experiment, "model.pretrained"):
            repository.config()
        model = model.model_copy(update={"revision": _revision(experiment, "model", repository, "config.json")})
    if (lora := model.lora) and lora.pretrained:
        revision = _revision(experiment, "model.lora", Repository(lora.pretrained, lora.revision), ADAPTER_CONFIG)
        model = model.model_copy(update={"lora": lora.model_copy(update={"revision": revision})})
    loss = experiment.loss
    if name := loss.frozen_model:
        repository = Repository(name, getattr(loss, "revision", None))
        revision = _revision(experiment, "loss", repository, "config.json", named_by=loss.frozen_key)
        loss = loss.model_copy(update={"revision": revision})
    return experiment.model_copy(update={"model": model, "loss": loss})


def _revision(
    experiment: Experiment, section: str, repository: Repository, config: str, named_by: str | None = None
) -> str:
    with blaming(experiment, f"{section}.{named_by or 'pretrained'}"):
        folder = repository.file(config).parent
    if not repository.is_folder:
        return folder.name  # the hub's cache names it for its commit
    files = [file for pattern in (config, "*.safetensors", "*.bin") for file in sorted(folder.glob(pattern))]
    cache = Location(str(cache_folder(Location(experiment.storage))))
    revision = digest_of(content_digests([Location(str(file)) for file in files], cache))
    with blaming(experiment, f"{section}.revision"):
        if repository.revision not in (None, revision):
            raise InputError(f"the folder {repository.name} holds other weights now. Restore them, or remove this key.")
    return revision


def generation_config_of(experiment: Experiment) -> dict[str, Any]:
    """The pretrained model's, unless the run replaces its vocabulary, by which its tokens lose their meaning."""
    model, tokenizer = experiment.model, getattr(experiment.data, "tokenizer", None)
    if not isinstance(model, FromHub) or not model.pretrained or tokenizer in ("byte", "char", "bpe"):
        return {}
    changes = model.config if isinstance(model, HuggingFace) and isinstance(model.config, dict) else {}
    stored = Repository(model.pretrained, model.revision).generation_config()
    return stored | {key: changes[key] for key in (*TOKEN_KEYS, "decoder_start_token_id") if key in changes}


def built_in_for(section: Pretrained) -> BuiltIn:
    config = architecture(Repository(section.pretrained, section.revision).config())
    if section.type not in ("auto", config.type):
        raise InputError(f"{section.pretrained} is no {section.type}. Set model.type to {config.type}.")
    return config.model_copy(update={key: getattr(section, key) for key in ("dropout", "lora", "freeze")})


class PretrainedWeights:
    def __init__(self, section: Pretrained, config: BuiltIn, grown: tuple[str, ...]) -> None:
        """The files may lack the last rows of the modules in `grown`."""
        self._repository, self._config, self._grown = Repository(section.pretrained, section.revision), config, grown
        self._embedding = f"{their_place(config, 'embed.tokens' if isinstance(config, Gpt) else 'embed').module}.weight"
        self._files = files_for_plan(self._repository) if is_outlining() else WeightFiles(self._repository)

    def has_own_head(self) -> bool:
        """Whether the files hold a head that differs from the embedding. transformers then ties nothing."""
        head, embedding = self._spelling(_HEAD), self._spelling(self._embedding)
        return bool(self._files and head and embedding and not torch.equal(*map(self._files.value, (head, embedding))))

    def stored_dtypes(self, shapes: dict[str, Size]) -> dict[str, torch.dtype]:
        """Of the weights that the files give whole. Raises if they lack one."""
        if not self._files:
            names = (name for name in shapes if name.rpartition(".")[0] not in self._grown)
            return dict.fromkeys(names, stated_dtype(self._repository))
        outlines = {name: self._ours(name, shape, self._files.outline) for name, shape in shapes.items()}
        return {name: outline.dtype for name, outline in outlines.items() if outline.shape == shapes[name]}

    def __call__(self, name: str, shape: Size) -> Tensor:
        assert self._files
        return with_new_rows(self._ours(name, shape, self._files.value), shape)

    def _ours(self, name: str, shape: Size, read: Callable[[str], Tensor]) -> Tensor:
        module, _, attribute = name.rpartition(".")
        place = their_place(self._config, module)
        found = self._spelling(theirs := f"{place.module}.{attribute}")
        if not found and theirs == self._embedding and self._config.tie_embeddings:
            found = self._spelling(_HEAD)  # of a tied pair, a file may keep either name
        if found and (stored := read(found)).ndim <= 2:
            ours = place.ours(stored)
            if ours.shape == shape or (module in self._grown and lacks_only_rows(ours, shape)):
                return ours
        raise InputError(f"{self._repository.name} has no `{theirs}` that fits its config.json. Use `type: hf`.")

    def _spelling(self, name: str) -> str | None:
        """Some files name their tensors from within the model without its head."""
        stored = self._files.stored if self._files else {}
        return next((spelling for spelling in (name, name.partition(".")[2]) if spelling in stored), None)
