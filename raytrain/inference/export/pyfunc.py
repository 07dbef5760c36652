"""What MLflow needs beside an export to load it as a pyfunc, with transformers and without raytrain."""

import json
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from raytrain import portable
from raytrain.config.schema.model import CLASS_ENDINGS, UserModel
from raytrain.core.hub import ADAPTER_CONFIG
from raytrain.inference.predictors import settings_of
from raytrain.inference.trained import TrainedModel
from raytrain.portable.predictor import Settings
from raytrain.portable.pyfunc import DESCRIPTION
from raytrain.runs.trackers.mlflow_pyfunc import save_pyfunc

_PACKAGE = "raytrain_portable"
_REQUIREMENTS = ("mlflow", "torch", "transformers", "tokenizers", "safetensors", "jinja2", "numpy", "pandas", "pillow")


def write_pyfunc(trained: TrainedModel, exported: Path, folder: Path) -> bool:
    """Makes the folder, unless the model's code or its inputs are the user's own."""
    if not (settings := settings_of(trained)) or isinstance(trained.experiment.model, UserModel):
        return False
    columns, loading = _columns(settings, trained.description.get("columns", {})), _loading(trained, exported, settings)
    code = folder.with_name(_PACKAGE)
    shutil.copytree(Path(portable.__file__).parent, code, ignore=shutil.ignore_patterns("__pycache__"))
    needed = [*_REQUIREMENTS, *["peft"] * bool(loading["base"])]
    pinned = [f"{name}=={version(name).partition('+')[0]}" for name in needed]
    kind = "vector" if settings.task == "embedding" else settings.problem_type
    save_pyfunc(folder, code, columns, kind, pinned)
    (folder / DESCRIPTION).write_text(
        json.dumps({"settings": asdict(settings), "columns": columns, **loading}, indent=2)
    )
    return True


def _columns(settings: Settings, named: dict[str, str]) -> dict[str, list[str]]:
    """Each input under the name that the training data has for it."""
    if settings.task == "image_classification":
        roles = {"image": ["image"]}
    elif settings.task in ("causal", "seq2seq"):
        roles = {"prompt": ["prompt", "text"]}
    elif settings.task == "embedding" or settings.is_reward:
        roles = {"text": ["text", *["anchor"] * (not settings.is_reward)]}
    else:
        roles = {"text": ["text"], "text_pair": ["text_pair"]}
    return {role: list(dict.fromkeys(named.get(name, name) for name in names)) for role, names in roles.items()}


def _loading(trained: TrainedModel, exported: Path, settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {"trust_remote_code": getattr(trained.experiment.model, "trust_remote_code", False)}
    found = {"auto_class": f"AutoModel{CLASS_ENDINGS[settings.task]}", "base": None, "embedding_rows": None}  # type: ignore[index]
    if (exported / ADAPTER_CONFIG).exists():
        adapter = json.loads((exported / ADAPTER_CONFIG).read_bytes())
        options |= {"revision": adapter["revision"]}
        options |= {"num_labels": len(settings.labels), "ignore_mismatched_sizes": True} if settings.labels else {}
        options |= {"pad_token_id": settings.pad_token_id} if settings.task == "sequence_classification" else {}
        config = trained.description.get("built_in") or trained.description["config"]
        rows = config.get("text_config", config).get("vocab_size") if trained.description.get("grows") else None
        found |= {"base": adapter["base_model_name_or_path"], "embedding_rows": rows}
    return found | {"options": options}
