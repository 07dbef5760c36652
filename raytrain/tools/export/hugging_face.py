"""A folder that `transformers` loads."""

from pathlib import Path
from typing import Any

import torch

from raytrain.config.schema.model import BuiltIn
from raytrain.core.errors import RaytrainError
from raytrain.core.hub import import_extra
from raytrain.models.conversion import their_configuration, their_tensors
from raytrain.models.hugging_face import errors_only, model_class
from raytrain.models.lora import merge_adapters
from raytrain.tools.export.checking import difference, logits, probe, round_weights
from raytrain.tools.trained import Trained
from raytrain.tools.writing import stop_tokens


def write_hugging_face(trained: Trained, folder: Path, dtype: torch.dtype) -> float:
    transformers = import_extra("transformers", "A Hugging Face folder")
    model: Any = trained.load(torch.device("cpu")).module
    expected = logits(model, inputs := probe(trained, model))
    if trained.experiment.model.lora:
        merge_adapters(model)
        difference(logits(model, inputs), expected, "the merged adapters")
    if dtype != torch.float32:
        round_weights(model.parameters(), dtype)
        expected = logits(model, inputs)

    with errors_only(transformers):
        if trained.built_in:
            model = _as_theirs(transformers, trained.built_in, dict(model.named_parameters()))
        _set_special_tokens(transformers, model, trained)
        for weight in model.parameters():  # and not the buffers, which would not round alike when loaded
            weight.data = weight.data.to(dtype)
        model.save_pretrained(folder)
        del model
        reloaded, report = reload(trained, str(folder))
    if misfits := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise RaytrainError(f"Nothing was exported: transformers does not find `{misfits[0]}` where it belongs.")
    return difference(logits(reloaded, inputs), expected, "the exported model")


def reload(trained: Trained, source: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    kind = model_class(import_extra("transformers", "An export"), trained.description.get("task", "causal"))
    trusts = getattr(trained.experiment.model, "trust_remote_code", False)
    return kind.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, use_kernels=False, trust_remote_code=trusts, **options
    )


def _as_theirs(transformers: Any, config: BuiltIn, weights: dict[str, Any]) -> Any:
    settings = their_configuration(config) | dict.fromkeys(["bos_token_id", "eos_token_id"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    model.load_state_dict(
        their_tensors(config, {name: weight.detach() for name, weight in weights.items()}), strict=False, assign=True
    )
    model.tie_weights()
    return model


def _set_special_tokens(transformers: Any, model: Any, trained: Trained) -> None:
    """So that generation stops where training has taught it to, and keeps its keys and values."""
    if not model.can_generate():
        return
    model.config.use_cache = True
    if (tokenizer := trained.tokenizer) and trained.description.get("task") != "seq2seq":
        stops = stop_tokens(trained)
        model.config.bos_token_id = next(iter(tokenizer.starts), None)
        model.config.eos_token_id = stops if stops[1:] else next(iter(stops), None)
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    if model.generation_config.pad_token_id is None and trained.tokenizer:
        model.generation_config.pad_token_id = trained.tokenizer.end
