"""What the data must know of a `type: hf` model, from its configuration alone."""

from typing import Any

from raytrain.config.loader import blaming
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import HuggingFace
from raytrain.core.hub import Repository, import_extra


def model_setting(experiment: Experiment, key: str) -> Any:
    """As stated, as stored, or else its family's default. None for another kind of model."""
    if not isinstance(model := experiment.model, HuggingFace):
        return None
    with blaming(experiment, "model"):
        source = model.config if isinstance(model.config, str) else model.pretrained
        config = Repository(source, model.revision).config() if source else {}
        config |= model.config if isinstance(model.config, dict) else {}
        kinds, name = import_extra("transformers", "`type: hf`").CONFIG_MAPPING, config.get("model_type")
        kind = kinds[name] if name in kinds else None  # noqa: SIM401 - its `get` does not see what it has
        return config.get(key, getattr(kind, key, None))
