"""From a model's hidden states to one vector for each text, as sentence-transformers describes that."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema.model import HuggingFace
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository
from raytrain.core.text import listed

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
SETTINGS_FILE = "config_sentence_transformers.json"


def embedding_settings(section: HuggingFace) -> dict[str, Any]:
    """For the model's description. Without settings of its own it gets mean pooling."""
    found: dict[str, Any] = {"pooling": "mean", "normalizes": False}
    repository = Repository(section.pretrained, section.revision) if section.pretrained else None
    if not repository or not (modules := repository.optional_json("modules.json")):
        return found
    kinds = {str(module["type"]).rpartition(".")[2]: module["path"] for module in modules}
    if other := kinds.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(f"its modules.json has a `{min(other)}` module. Name a model that only pools and normalizes.")
    if "Pooling" in kinds:
        found["pooling"] = _mode_in(repository.optional_json(f"{kinds['Pooling']}/config.json") or {})
    return found | {"normalizes": "Normalize" in kinds, "sentence_settings": repository.optional_json(SETTINGS_FILE)}


def _mode_in(config: Mapping[str, Any]) -> str:
    names = {flag: mode for mode, flag in POOLING_FLAGS.items()}
    flagged = [names.get(key, key) for key, is_set in config.items() if key.startswith("pooling_mode_") and is_set]
    stated = config.get("pooling_mode", flagged)
    modes = [stated] if isinstance(stated, str) else list(stated)
    if len(modes) != 1 or modes[0] not in POOLING_FLAGS:
        raise InputError(f"it pools by {modes}. Name a model that pools by {listed(POOLING_FLAGS)}.")
    return modes[0]


def pooled(output: Any, mask: Tensor, mode: str) -> Tensor:
    """The padding is on the right. A user's model may have pooled already."""
    states = (output["last_hidden_state"] if isinstance(output, Mapping) else output).float()
    if states.ndim == 2:
        return states
    is_real = mask.bool()[..., None]
    if mode == "mean":
        return states.where(is_real, 0).sum(1) / is_real.sum(1)
    if mode == "max":
        return states.where(is_real, -torch.inf).amax(1)
    return states[:, 0] if mode == "cls" else states[torch.arange(len(states)), mask.sum(1) - 1]
