"""How a model pools its hidden states, as sentence-transformers describes that."""

from collections.abc import Mapping
from typing import Any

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
