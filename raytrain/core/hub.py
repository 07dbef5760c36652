"""A Hugging Face model's files, from its id or its folder."""

import importlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.text import first_line

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def import_extra(name: str, needed_for: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ImportError:
        raise InputError(f"{needed_for} needs {name}. Install it with: pip install {name}") from None
    if name == "transformers":
        module.logging.disable_progress_bar()
    return module


@dataclass(frozen=True)
class Repository:
    name: str
    """An id, or the absolute path of a folder."""
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {} if self.is_folder else {"revision": self.revision}

    def commit(self) -> str:
        return self._file("config.json").parent.name

    def config(self) -> dict[str, Any]:
        return self._json("config.json")

    def weight_files(self) -> list[Path]:
        with suppress(InputError):  # offline, or behind a mirror, a file that does not exist looks like a failure
            if whole := self._find(_WEIGHTS):
                return [whole]
        if not self._find(_INDEX):
            raise InputError(f"{self.name} has no {_WEIGHTS}. Use `type: hf`, which reads other formats too.")
        return [self._file(name) for name in sorted(set(self._json(_INDEX).get("weight_map", {}).values()))]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self._file(name).read_bytes())
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise InputError(f"{self._file(name)} is not a JSON object. Download or export the model again.")
        return content

    def _file(self, name: str) -> Path:
        if found := self._find(name):
            return found
        if name == "config.json" and self._find("adapter_config.json"):
            raise InputError(f"{self.name} holds only an adapter. Merge it into its base model first.")
        raise InputError(f"{self.name} has no {name}. Name a model's id, or a folder that `save_pretrained` wrote.")

    def _find(self, name: str) -> Path | None:
        if self.is_folder:
            return file if (file := Path(self.name, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        logging.getLogger("httpx").setLevel(logging.WARNING)
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's client has many kinds
            raise InputError(
                f"{self.name} is no folder, and Hugging Face did not give it: {first_line(error)} "
                "Check the id and the revision; a gated model needs HF_TOKEN."
            ) from None
