"""Writing an export beside its place, checking it, and only then moving it in."""

import errno
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from raytrain.config.schema.model import HuggingFace, UserModel
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.hub import PROCESSOR_FILES
from raytrain.core.text import first_line
from raytrain.data.text.making import as_fast
from raytrain.data.text.tokenizers import PlainTokenizer
from raytrain.inference.export.adapter import write_adapter
from raytrain.inference.export.hugging_face import write_hugging_face
from raytrain.inference.export.placing import MANIFEST, files_below, move_in
from raytrain.inference.export.plain import write_plain
from raytrain.inference.export.sentence_modules import write_sentence_modules
from raytrain.inference.trained import TrainedModel
from raytrain.models.hugging_face import processor_configs_of
from raytrain.runs.documents import encode

Dtype = Literal["fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SCRATCH = ".export-"


@dataclass(frozen=True)
class Exported:
    run: str
    step: int
    kind: Literal["hugging_face", "adapter", "safetensors"]
    dtype: Dtype
    files: list[str]
    largest_difference: float | None
    """Between the logits of the trained model and of the files. None where the tensors were compared instead."""


def export(trained: TrainedModel, folder: Path, *, adapter: bool, dtype: Dtype, overwrite: bool) -> Exported:
    _check_folder(trained, folder, adapter=adapter, overwrite=overwrite)
    if dtype not in _DTYPES:
        raise InputError(f"`{dtype}` is no type to export in. Use fp32, bf16 or fp16.")
    is_own = isinstance(trained.experiment.model, UserModel)
    kind: Literal["hugging_face", "adapter", "safetensors"] = (
        "adapter" if adapter else "safetensors" if is_own else "hugging_face"
    )
    write = {"adapter": write_adapter, "safetensors": write_plain, "hugging_face": write_hugging_face}[kind]

    with _scratch_beside(folder) as scratch:
        (draft := scratch / "new").mkdir()
        difference = write(trained, draft, _DTYPES[dtype])
        _write_tokenizer(trained, draft)
        for name, config in _processor_configs(trained).items():
            (draft / name).write_text(json.dumps(config, indent=2) + "\n")
        if trained.description.get("task") == "embedding":
            write_sentence_modules(trained, draft)
        files = sorted([MANIFEST, *(file.relative_to(draft).as_posix() for file in files_below(draft))])
        exported = Exported(str(trained.run), trained.checkpoint.step, kind, dtype, files, difference)
        (draft / MANIFEST).write_bytes(encode(asdict(exported)))
        for file in files_below(draft):
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read
        move_in(draft, folder)
    return exported


def _check_folder(trained: TrainedModel, folder: Path, *, adapter: bool, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder.")
    if not overwrite and any(not file.name.startswith(_SCRATCH) for file in folder.iterdir()):
        raise InputError(f"{folder} is not empty. Name another folder, or add --overwrite.")
    base = getattr(trained.experiment.model, "pretrained", None)
    if adapter and base and Path(base).resolve() == folder.resolve():
        raise InputError(f"{folder} holds the pretrained model, which the adapter needs. Name another folder.")


@contextmanager
def _scratch_beside(folder: Path) -> Iterator[Path]:
    """On the same file system, so that moving in takes no room. A failure to write becomes a message."""
    try:
        (parent := folder if folder.is_dir() else folder.absolute().parent).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=_SCRATCH) as scratch:
            yield Path(scratch)
    except (OSError, SafetensorError) as error:
        # safetensors passes on only the text of the system's error.
        is_full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        hint = " Make room, export in a smaller --dtype, or name a folder on another disk." * is_full
        raise RaytrainError(f"Nothing was exported to {folder}: {first_line(error)}{hint}") from None


def _write_tokenizer(trained: TrainedModel, folder: Path) -> None:
    if tokenizer := trained.tokenizer:
        files = as_fast(tokenizer, with_end=False) if isinstance(tokenizer, PlainTokenizer) else tokenizer.files
        for name, content in files.items():
            (folder / name).write_text(content, "utf-8")


def _processor_configs(trained: TrainedModel) -> dict[str, Any]:
    """For a run that did not store them, they are read from the pretrained model, if that is still at hand."""
    section, description = trained.experiment.model, trained.description
    if own := description.get("preprocessing"):
        return {name: config for name, config in own.items() if name in PROCESSOR_FILES}
    if "processor_configs" in description or not isinstance(section, HuggingFace):
        return dict(description.get("processor_configs", {}))
    return processor_configs_of(section, description["task"], description["config"])
