"""Untouched `transformers` models."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from raytrain.config.schema.learning import HuggingFace
from raytrain.core.batch import Batch
from raytrain.core.blueprint import Blueprint
from raytrain.core.devices import seed_generators
from raytrain.core.errors import InputError
from raytrain.core.text import did_you_mean
from raytrain.models.structure import find_blocks

_STYLES = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "column_gather",
    "rowwise_split_input": "row_split",
    "embedding_rowwise": "embedding",
    "replicated_with_grad_allreduce": "partial",
}


def hugging_face_model(section: HuggingFace, data_vocab_size: int | None, seed: int) -> Blueprint:
    transformers = _import_transformers()
    seed_generators(seed)
    try:
        config = _configuration(transformers, section, data_vocab_size)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        if section.pretrained and torch.get_default_device().type != "meta":
            # By default it swaps in kernels from the hub: downloaded code, which cannot be traced or split.
            module = kind.from_pretrained(
                section.pretrained, config=config, dtype=torch.float32, trust_remote_code=False, use_kernels=False
            )
        else:
            module = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:  # transformers and the hub's client have many kinds, all of them explained
        raise InputError(f"transformers cannot make this model: {str(error).strip().splitlines()[0]}") from None

    heads = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    blueprint = Blueprint(
        module,
        blocks=find_blocks(module),
        tensor_plan={pattern: _STYLES.get(style, style) for pattern, style in (module.tp_plan or {}).items()},
        attention_heads=tuple(filter(None, heads)),
    )
    return replace(blueprint, adapt=partial(_with_decoder_inputs, module)) if config.is_encoder_decoder else blueprint


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("`type: hf` needs transformers. Install it with: pip install 'transformers>=5.27'") from None
    transformers.logging.disable_progress_bar()
    return transformers


def _configuration(transformers: Any, section: HuggingFace, data_vocab_size: int | None) -> Any:
    source = section.config if isinstance(section.config, str) else section.pretrained
    changes = dict(section.config) if isinstance(section.config, dict) else {}
    if source:
        base = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    elif (model_type := changes.pop("model_type")) in transformers.CONFIG_MAPPING:
        base = transformers.AutoConfig.for_model(model_type)
        changes = ({"vocab_size": data_vocab_size} if data_vocab_size else {}) | changes
    else:
        mend = did_you_mean(str(model_type), transformers.CONFIG_MAPPING.keys())
        raise InputError(f"transformers knows no model_type `{model_type}`.{mend}")

    # transformers would take a misspelt key in silence.
    known = {*base.to_dict(), *base.attribute_map, "attn_implementation", "decoder_start_token_id"}
    if unknown := [key for key in changes if key not in known]:
        raise InputError(f"a {base.model_type} configuration has no `{unknown[0]}`.{did_you_mean(unknown[0], known)}")
    if source:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **changes)
    else:
        with _errors_only(transformers):  # it warns that a small vocabulary lacks the default special tokens
            config = transformers.AutoConfig.for_model(base.model_type, **changes)

    vocab_size = config.get_text_config().vocab_size
    if data_vocab_size and vocab_size < data_vocab_size:
        raise InputError(f"the model has {vocab_size:,} tokens, and the data {data_vocab_size:,}. Make them agree.")
    config.use_cache = False
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    return config


@contextmanager
def _errors_only(transformers: Any) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _with_decoder_inputs(module: Any, batch: Batch) -> Batch:
    """The decoder reads the labels, shifted right. The model would do that itself only to compute its own loss."""
    if "decoder_input_ids" in batch.kwargs:
        return batch
    if batch.target is None:
        raise InputError("An encoder-decoder model needs `labels` or `decoder_input_ids` in its samples.")
    shifted = module.prepare_decoder_input_ids_from_labels(batch.target)
    return replace(batch, kwargs=batch.kwargs | {"decoder_input_ids": shifted})
