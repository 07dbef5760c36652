"""An exported folder as an MLflow pyfunc."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .predictor import Predictor, Settings

DESCRIPTION = "raytrain-pyfunc.json"


@dataclass(frozen=True)
class Served:
    predictor: Predictor
    columns: dict[str, list[str]]
    """The names that each input may have."""

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        import pandas

        rows = [self._row(values) for values in model_input.to_dict("records")]
        return pandas.DataFrame({"prediction": self.predictor(rows, **params or {})}, index=model_input.index)

    def _row(self, values: dict[str, Any]) -> dict[str, Any]:
        """An image is its bytes, or those in base64. It is never a path: a server would read its own files."""
        row = {}
        for role, names in self.columns.items():
            value = next((values[name] for name in names if isinstance(values.get(name), str | bytes)), None)
            if value is None and role != "text_pair":
                raise ValueError(f"A row has no `{names[0]}`.")
            row[role] = base64.b64decode(value, validate=True) if role == "image" and isinstance(value, str) else value
        return row


def _load_pyfunc(path: str) -> Served:
    """MLflow calls this, by this name."""
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    described = json.loads(Path(path, DESCRIPTION).read_bytes())
    settings, base, options = Settings(**described["settings"]), described["base"], described["options"]
    model = getattr(transformers, described["auto_class"]).from_pretrained(base or path, **options)
    if base:
        import peft

        if described["embedding_rows"]:
            model.resize_token_embeddings(described["embedding_rows"], mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, path)
    model = model.eval().to("cuda") if torch.cuda.is_available() else model.eval().float()
    if settings.task != "image_classification":
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path)
        return Served(Predictor(model, settings, tokenizer), described["columns"])
    processor = AutoImageProcessor.from_pretrained(path, backend="pil")

    def preprocess(image: Any) -> Any:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    return Served(Predictor(model, settings, preprocess=preprocess), described["columns"])
