"""A trained model as a `Predictor`, and as a model of `transformers`."""

from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.hub import import_extra
from raytrain.data.images import preprocessing
from raytrain.data.text.making import as_fast
from raytrain.data.text.tokenizers import FastTokenizer, PlainTokenizer, load_tokenizer
from raytrain.inference.export.hugging_face import transformers_config
from raytrain.inference.generation import stop_tokens
from raytrain.inference.trained import TrainedModel
from raytrain.models.conversion import their_tensors
from raytrain.models.hugging_face import quietly
from raytrain.models.lora import merge_adapters
from raytrain.portable.predictor import Predictor, Settings


def settings_of(trained: TrainedModel) -> Settings | None:
    """None for a model whose inputs only the user's own dataset knows."""
    described, head = trained.description, trained.description.get("head", {})
    task = described.get("data_task") or described.get("task", "causal")
    writes = task in ("causal", "seq2seq")
    if not (head or (writes and trained.tokenizer and "task" in described)):
        return None
    tokenizer = _fast_tokenizer(trained)
    return Settings(
        task,
        described["max_length"] if task == "causal" else trained.longest_input,
        head.get("pad_token_id", tokenizer.pad if tokenizer else 0),
        head.get("labels", []),
        head.get("problem_type", ""),
        has_token_types=task == "sequence_classification" and described.get("config", {}).get("type_vocab_size", 0) > 1,
        pooling=described.get("pooling", "mean"),
        normalizes=described.get("normalizes", False),
        is_chat=described["is_chat"],
        is_reward=head.get("labels") == ["reward"],
        stops=stop_tokens(trained) if writes else [],
    )


def required_settings(trained: TrainedModel) -> Settings:
    if settings := settings_of(trained):
        return settings
    raise InputError(f"Only your own code knows the inputs of {trained.run}. `raytrain.load_model` gives its module.")


def predictor_of(trained: TrainedModel) -> Predictor:
    settings, tokenizer = required_settings(trained), _fast_tokenizer(trained)
    if tokenizer:
        return Predictor(_as_transformers(trained), settings, tokenizer.in_transformers)
    return Predictor(trained.load().module, settings, preprocess=preprocessing(trained.description["preprocessing"]))


def _fast_tokenizer(trained: TrainedModel) -> FastTokenizer | None:
    own = trained.tokenizer
    tokenizer = load_tokenizer(as_fast(own, with_end=False)) if isinstance(own, PlainTokenizer) else own
    return tokenizer if isinstance(tokenizer, FastTokenizer) else None


def _as_transformers(trained: TrainedModel) -> Any:
    module = trained.load().module
    if not (config := trained.built_in):
        return module
    transformers, device = import_extra("transformers", "This command"), next(module.parameters()).device
    merge_adapters(module)
    with quietly(transformers):
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(theirs := transformers_config(transformers, config))]
        return kind.from_pretrained(None, config=theirs, state_dict=their_tensors(config, module.state_dict())).to(
            device
        )
