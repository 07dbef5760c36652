"""A Hugging Face model's files, from its id or its folder."""

import errno
import importlib
import importlib.util
import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from raytrain.core.errors import InputError, TransientError
from raytrain.core.text import first_line

T = TypeVar("T")

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
GENERATION_KEYS = (
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "early_stopping", "length_penalty", "num_return_sequences"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "bad_words_ids"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
    *("remove_invalid_values", "output_scores", "return_dict_in_generate"),
)
"""What config.json said about generation before that had a file of its own."""


def _is_not_torchaos_noise(record: logging.LogRecord) -> bool:
    """transformers imports torchao if it is there. That reports kernels for other builds, and its own deprecations."""
    return not re.match(r"Failed to load .*torchao|<enum .* is an Enum subclass", record.getMessage())


def _import_bitsandbytes() -> None:
    """On some CPUs it would run a kernel from the hub, through `kernels`. peft imports it if it is there."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hidden, modules["kernels"] = modules.get("kernels"), None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": hidden} if hidden else {})


def import_extra(name: str, needed_for: str) -> Any:
    for logger in ("torchao", "torch.utils._pytree"):
        logging.getLogger(logger).addFilter(_is_not_torchaos_noise)
    try:
        if name == "bitsandbytes" or (name == "peft" and importlib.util.find_spec("bitsandbytes")):
            _import_bitsandbytes()
        module = importlib.import_module(name)
    except ImportError:
        raise InputError(f"{needed_for} needs {name}. Install it with: pip install {name}") from None
    if name == "transformers":
        module.logging.disable_progress_bar()
    return module


def raise_if_download_failed(error: BaseException, what: str) -> None:
    """Tell a hub that is down, or a full disk, from a wrong name. Libraries report both as a file that is missing."""
    from huggingface_hub import errors

    for cause in _causes(error):
        status = _status(cause)
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "Make room, or set HF_HOME to a folder on another disk."
        elif isinstance(cause, errors.HTTPError | errors.XetDownloadError) and (
            status is None or status >= 500 or status in (408, 429)
        ):
            hint = "Try again, or set HF_HUB_OFFLINE=1 if this machine has it already."
        else:
            continue
        raise TransientError(f"{what} could not be downloaded from Hugging Face: {first_line(cause)} {hint}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class MissingFileError(InputError):
    """A model lacks a file, or the hub does not give it."""


@dataclass(frozen=True)
class StoredWeight:
    file: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors writes it, such as `BF16`."""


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

    def config(self) -> dict[str, Any]:
        return self._json("config.json")

    def generation_config(self) -> dict[str, Any]:
        """Its stop tokens and sampling defaults, wherever it keeps them."""
        config, own = self.config(), self._find_optional("generation_config.json")
        keys = TOKEN_KEYS if own else (*TOKEN_KEYS, *GENERATION_KEYS)
        layers = [{key: part.get(key) for key in keys} for part in (config.get("text_config") or {}, config)]
        layers += [self._json("generation_config.json")] if own else []
        found = {key: value for layer in layers for key, value in layer.items() if value is not None}
        return {key: value for key, value in found.items() if key not in ("_from_model_config", "transformers_version")}

    def processor_configs(self) -> dict[str, Any]:
        """How it prepares images, by the name of the file that says so."""
        return {name: self._json(name) for name in PROCESSOR_FILES if self._find_optional(name)}

    def optional_json(self, name: str) -> Any:
        """None if it has no such file."""
        try:
            return json.loads(file.read_bytes()) if (file := self._find_optional(name)) else None
        except (ValueError, RecursionError):
            raise InputError(f"{self.file(name)} is not JSON. Download or export the model again.") from None

    def stored_weights(self) -> dict[str, StoredWeight]:
        """By their names. Of a file that is not on this machine, only the header is fetched."""
        return {
            name: StoredWeight(file, tuple(shape), dtype)
            for file in self._weight_file_names()
            for name, (shape, dtype) in self._header_of(file).items()
        }

    def has_pickled_weights(self) -> bool:
        """Whether it has them in the form that came before safetensors. Nothing is downloaded."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode

        def ask(name: str, file: str, revision: str | None) -> object:
            return get_hf_file_metadata(hf_hub_url(name, file, revision=revision))

        for name in _PICKLED:
            with suppress(InputError):
                if self._at_hand(name) or (not self.is_folder and not is_offline_mode() and self._from_hub(ask, name)):
                    return True
        return False

    def file(self, name: str) -> Path:
        if found := self._find(name):
            return found
        raise self._lack_of(name)

    def _weight_file_names(self) -> list[str]:
        if self._at_hand(_WEIGHTS) or not self._find_optional(_INDEX):
            return [_WEIGHTS]
        return sorted(set(self._json(_INDEX).get("weight_map", {}).values()))

    def _header_of(self, name: str) -> dict[str, tuple[list[int], str]]:
        from huggingface_hub import is_offline_mode, parse_safetensors_file_metadata
        from safetensors import SafetensorError, safe_open

        if not (self.is_folder or is_offline_mode() or self._at_hand(name)):
            if not (header := self._from_hub(parse_safetensors_file_metadata, name)):
                raise self._lack_of(name)
            return {key: (tensor.shape, tensor.dtype) for key, tensor in header.tensors.items()}
        try:
            with safe_open(self.file(name), "numpy") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - it is no mapping
                return {key: (one.get_shape(), one.get_dtype()) for key, one in slices.items()}
        except SafetensorError as error:
            raise InputError(f"the weights of {self.name} are damaged: {first_line(error)}") from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.file(name).read_bytes())
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise InputError(f"{self.file(name)} is not a JSON object. Download or export the model again.")
        return content

    def _lack_of(self, name: str) -> MissingFileError:
        if name == _WEIGHTS:
            return MissingFileError(f"{self.name} has no {_WEIGHTS}. Use `type: hf`, which reads other formats too.")
        if name == "config.json" and self._find(ADAPTER_CONFIG):
            return MissingFileError(
                f"{self.name} holds only an adapter. Name its base here, and it as model.lora.pretrained."
            )
        return MissingFileError(
            f"{self.name} has no {name}. Name a model's id, or a folder that `save_pretrained` wrote."
        )

    def _find_optional(self, name: str) -> Path | None:
        with suppress(MissingFileError):  # offline, or behind a mirror, a file that does not exist looks like a refusal
            return self._find(name)
        return None

    def _find(self, name: str) -> Path | None:
        if self.is_folder:
            return self._at_hand(name)
        from huggingface_hub import hf_hub_download

        found = self._from_hub(hf_hub_download, name)
        return Path(found) if found else None

    def _at_hand(self, name: str) -> Path | None:
        found = Path(self.name, name) if self.is_folder else self._cached(name)
        return Path(found) if isinstance(found, str | Path) and Path(found).is_file() else None

    def _cached(self, name: str) -> object:
        """The file's path, a mark if the hub has once said that it has none, or None."""
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # it is no id, as asking the hub will say
            return try_to_load_from_cache(self.name, name, revision=self.revision)
        return None

    def _from_hub(self, ask: Callable[..., T], name: str) -> T | None:
        """None if there is no such file."""
        from huggingface_hub import errors, is_offline_mode

        logging.getLogger("httpx").setLevel(logging.WARNING)
        try:
            return ask(self.name, name, revision=self.revision)
        except Exception as error:  # the hub's client has many kinds
            # A mirror's 404 does not say what is missing.
            is_wrong_name = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
            if 404 in map(_status, _causes(error)) and not is_wrong_name:
                return None
            if (known := self._cached(name)) and not isinstance(known, str):
                return None
            raise_if_download_failed(error, f"{name} of {self.name}")
            if is_offline_mode():
                raise MissingFileError(
                    f"{self.name} is no folder, and its {name} has not been downloaded. Unset HF_HUB_OFFLINE for that."
                ) from None
            raise MissingFileError(
                f"{self.name} is no folder, and Hugging Face did not give its {name}: {first_line(error)} "
                "Check the id and the revision; a gated model needs HF_TOKEN."
            ) from None
