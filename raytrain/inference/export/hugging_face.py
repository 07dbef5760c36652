"""A folder that `transformers` loads."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.schema.model import BuiltIn
from raytrain.core.hub import import_extra
from raytrain.inference.export.checking import as_published, difference, logits, probe, round_weights
from raytrain.inference.export.streaming import write_streaming
from raytrain.inference.generation import pretrained_generation_config, stop_tokens
from raytrain.inference.trained import TrainedModel
from raytrain.models.conversion import their_configuration, their_tensors
from raytrain.models.hugging_face import has_own_head, quietly
from raytrain.models.hugging_face_config import nested_configs, set_use_cache
from raytrain.models.lora import merge_adapters
from raytrain.tensors.module_tensors import ModuleTensors


def write_hugging_face(trained: TrainedModel, folder: Path, dtype: torch.dtype) -> float:
    transformers = import_extra("transformers", "A Hugging Face folder")
    spec = trained.lazy()
    model: Any = spec.module
    expected = logits(model, inputs := probe(spec))
    if trained.lora:
        merge_adapters(model)
        difference(logits(model, inputs), expected, "the merged adapters")
    if dtype != torch.float32:
        round_weights(model, dict(model.named_parameters()), dtype)
        expected = logits(model, inputs)

    with quietly(transformers):
        theirs = _as_theirs(transformers, trained.built_in) if trained.built_in else model
        _write_configs(transformers, theirs, trained, folder, dtype)
        from transformers.core_model_loading import revert_weight_conversion  # what `save_pretrained` calls

        built_in, state = trained.built_in, _state(model)
        convert = partial(their_tensors, built_in) if built_in else partial(revert_weight_conversion, model)
        # Buffers keep their type, since they would not round alike when loaded.
        dtypes = {name: dtype if isinstance(one, nn.Parameter) else one.dtype for name, one in state.items()}
        write_streaming(folder, state, dtypes, convert)
    return difference(logits(as_published(trained, str(folder)), inputs), expected, "the exported model")


def _state(model: Any) -> dict[str, Tensor]:
    """A tied weight stands once, under the name that transformers ties the others to."""
    tensors, kept = ModuleTensors(model), model.state_dict().keys()
    tied = getattr(model, "all_tied_weights_keys", None)
    state: dict[str, Tensor] = {}
    for name, aliases in tensors.aliases.items():
        own = [name] if tied is None else [alias for alias in aliases if alias not in tied] or [name]
        state |= {alias: tensors[name] for alias in own if alias in kept}
    return state


def transformers_config(transformers: Any, config: BuiltIn) -> Any:
    settings = their_configuration(config) | dict.fromkeys(["bos_token_id", "eos_token_id"])
    return transformers.AutoConfig.for_model(**settings)


def _as_theirs(transformers: Any, config: BuiltIn) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers_config(transformers, config))


def _write_configs(transformers: Any, model: Any, trained: TrainedModel, folder: Path, dtype: torch.dtype) -> None:
    generation = _generation_config(trained) if model.can_generate() else None
    if generation is not None:
        set_use_cache(model.config, True)
        _set_special_tokens(model.config, generation)
        model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    if problem_type := trained.description.get("problem_type"):
        model.config.problem_type = problem_type
    shares_weights = any(aliases[1:] for aliases in ModuleTensors(model).aliases.values())
    model.save_pretrained(folder, state_dict={})
    stored = trained.description.get("config", {})
    for part in nested_configs(model.config):
        part.dtype = dtype
        if getattr(part, "tie_word_embeddings", False) and has_own_head(model) and not shares_weights:
            part.tie_word_embeddings = False  # other programs would drop the head
    for part, was in [(model.config, stored), (model.config.get_text_config(), stored.get("text_config") or {})]:
        if was.get("output_router_logits"):  # training has taken the balance loss over
            part.output_router_logits = True
    config = model.config
    if stored.get("model_type") in ("emu3", "mllama"):
        # Their text models are found only through the configuration of the whole.
        config = transformers.AutoConfig.for_model(
            **stored | {"text_config": config, "architectures": config.architectures}
        )
    config.save_pretrained(folder)
    if generation is not None:  # transformers refuses to write some generation configs that it reads
        file = folder / "generation_config.json"
        amended = json.loads(file.read_bytes()) | generation | {"_from_model_config": False}
        file.write_text(json.dumps(amended, indent=2, sort_keys=True) + "\n")


def _generation_config(trained: TrainedModel) -> dict[str, Any]:
    """The pretrained model's, with the tokens at which training has taught it to stop."""
    kept, tokenizer = pretrained_generation_config(trained), trained.tokenizer
    if not tokenizer or trained.description.get("task") == "seq2seq":
        return kept
    stops = stop_tokens(trained)
    of_tokenizer = {"bos_token_id": next(iter(tokenizer.starts), None), "pad_token_id": tokenizer.end}
    return of_tokenizer | kept | {"eos_token_id": stops if stops[1:] else next(iter(stops), None)}


def _set_special_tokens(config: Any, generation: dict[str, Any]) -> None:
    """Some programs read them from config.json. A model may compute with its padding token, so that stays."""
    from huggingface_hub.errors import StrictDataclassError

    for key in generation.keys() & {"bos_token_id", "eos_token_id"}:
        for part in (config, config.get_text_config()):
            with suppress(StrictDataclassError):  # some models take only one end token
                setattr(part, key, generation[key])
