"""The files by which sentence-transformers knows how an exported model pools."""

import json
from pathlib import Path
from typing import Any

from raytrain.inference.trained import TrainedModel
from raytrain.models.embeddings import POOLING_FLAGS, SETTINGS_FILE


def write_sentence_modules(trained: TrainedModel, folder: Path) -> None:
    """In the form that its older releases read too."""
    description = trained.description
    config, paths = description["config"], {"Transformer": "", "Pooling": "1_Pooling"}
    paths |= {"Normalize": "2_Normalize"} if description["normalizes"] else {}
    width = next(config[key] for key in ("hidden_size", "dim", "n_embd", "d_model") if key in config)
    flags = {flag: mode == description["pooling"] for mode, flag in POOLING_FLAGS.items()}
    files: dict[str, Any] = {
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        "sentence_bert_config.json": {"max_seq_length": trained.longest_input, "do_lower_case": False},
        SETTINGS_FILE: description.get("sentence_settings") or {"similarity_fn_name": "cosine"},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
