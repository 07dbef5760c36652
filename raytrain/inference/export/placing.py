"""Moving an export into a folder that may hold another model, and files of the user's."""

import json
import re
from pathlib import Path
from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.hub import PROCESSOR_FILES

MANIFEST = "raytrain-export.json"
_OF_A_MODEL = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors|pytorch_model(-\d{5}-of-\d{5})?\.bin"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json|adapter_model\.(safetensors|bin)"
    r"|(adapter|generation|tokenizer)_config\.json|(tokenizer|special_tokens_map|added_tokens|tekken)\.json"
    r"|chat_template\.(jinja|json)|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
)
"""The names that transformers, peft and sentence-transformers look for. Another model's would load with the new one."""
_BESIDE_A_TOKENIZER = ("vocab.json", "vocab.txt", "merges.txt")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_BELOW = ("additional_chat_templates/*.jinja", "1_Pooling/config.json")


def move_in(draft: Path, folder: Path) -> None:
    """Of what the folder holds, only a model's files go, and only once the new ones are there."""
    if not folder.exists():
        draft.rename(folder)
        return
    earlier, new = _files_of_a_model(folder), {folder / file.relative_to(draft): file for file in files_below(draft)}
    earlier |= {place for place in new if place.name in PROCESSOR_FILES and not place.is_dir()}
    if in_the_way := [place for place in new if place.exists() and place not in earlier]:
        raise InputError(f"{in_the_way[0]} is no model's file, and the export needs its name. Move it away.")
    for place, file in new.items():
        place.parent.mkdir(exist_ok=True)
        file.replace(place)
    for file in earlier - new.keys():
        file.unlink()


def files_below(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def _files_of_a_model(folder: Path) -> set[Path]:
    """A name that anyone might choose counts only where the folder shows what it is."""
    listed = _json_object(folder / MANIFEST).get("files")
    names = [MANIFEST, *(listed if isinstance(listed, list) else ())]
    if (folder / "tokenizer_config.json").exists() and not listed:
        names += _BESIDE_A_TOKENIZER
    if "model_type" in _json_object(folder / "config.json"):
        names.append("config.json")
    for index in _INDEXES:
        shards = _json_object(folder / index).get("weight_map")
        names += set(map(str, shards.values())) if isinstance(shards, dict) else ()
    found = [file for file in folder.iterdir() if file.name in names or _OF_A_MODEL.fullmatch(file.name)]
    return {
        file for file in (*found, *(one for pattern in _BELOW for one in folder.glob(pattern))) if not file.is_dir()
    }


def _json_object(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
