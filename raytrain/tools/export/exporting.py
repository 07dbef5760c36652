"""Writing an export beside its place, checking it, and only then moving it in."""

import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch

from raytrain.config.schema.model import UserModel
from raytrain.core.errors import InputError
from raytrain.data.text.making import as_fast
from raytrain.data.text.tokenizers import PlainTokenizer
from raytrain.runs.documents import encode
from raytrain.tools.export.adapter import write_adapter
from raytrain.tools.export.hugging_face import write_hugging_face
from raytrain.tools.export.plain import write_plain
from raytrain.tools.trained import Trained

Dtype = Literal["fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MANIFEST = "raytrain-export.json"
_OTHER_WEIGHTS = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "adapter_config.json",
)
"""Left over from another model, any of these would be loaded in place of the new ones."""


@dataclass(frozen=True)
class Exported:
    run: str
    step: int
    kind: Literal["hugging_face", "adapter", "safetensors"]
    dtype: Dtype
    files: list[str]
    largest_difference: float | None
    """Between the logits of the trained model and of the files. None where the tensors were compared instead."""


def export(trained: Trained, folder: Path, *, adapter: bool, dtype: Dtype, overwrite: bool) -> Exported:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder.")
    if folder.is_dir() and any(folder.iterdir()) and not overwrite:
        raise InputError(f"{folder} is not empty. Name another folder, or add --overwrite.")
    if dtype not in _DTYPES:
        raise InputError(f"`{dtype}` is no type to export in. Use fp32, bf16 or fp16.")
    is_own = isinstance(trained.experiment.model, UserModel)
    kind: Literal["hugging_face", "adapter", "safetensors"] = (
        "adapter" if adapter else "safetensors" if is_own else "hugging_face"
    )
    write = {"adapter": write_adapter, "safetensors": write_plain, "hugging_face": write_hugging_face}[kind]

    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=folder if folder.is_dir() else folder.absolute().parent, prefix=".export-"
    ) as scratch:
        (draft := Path(scratch, "new")).mkdir()
        difference = write(trained, draft, _DTYPES[dtype])
        _write_tokenizer(trained, draft)
        files = sorted([_MANIFEST, *(file.name for file in draft.iterdir())])
        exported = Exported(str(trained.run), trained.checkpoint.step, kind, dtype, files, difference)
        (draft / _MANIFEST).write_bytes(encode(asdict(exported)))
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read
        _move_in(draft, folder)
    return exported


def _write_tokenizer(trained: Trained, folder: Path) -> None:
    if tokenizer := trained.tokenizer:
        files = as_fast(tokenizer, with_end=False) if isinstance(tokenizer, PlainTokenizer) else tokenizer.files
        for name, content in files.items():
            (folder / name).write_text(content, "utf-8")


def _move_in(draft: Path, folder: Path) -> None:
    """Of what the folder holds, only a model's files go."""
    if not folder.exists():
        draft.rename(folder)
        return
    try:
        earlier = list(json.loads((folder / _MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        earlier = []
    for file in folder.iterdir():
        if file.is_file() and (file.name in earlier or any(map(file.match, _OTHER_WEIGHTS))):
            file.unlink()
    for file in draft.iterdir():
        file.replace(folder / file.name)
