"""Untouched `transformers` models."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from raytrain.config.schema.model import CLASS_ENDINGS, HuggingFace, Task
from raytrain.core.batch import Batch
from raytrain.core.blueprint import Blueprint
from raytrain.core.devices import seed_generators
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository, import_extra
from raytrain.core.text import did_you_mean, first_line
from raytrain.models.attention import visible
from raytrain.models.structure import find_blocks
from raytrain.models.tensor_plans import tensor_plan_of


def hugging_face_model(section: HuggingFace, data_vocab_size: int | None, seed: int) -> Blueprint:
    transformers = import_extra("transformers", "`type: hf`")
    seed_generators(seed)
    try:
        config = _configuration(transformers, section, data_vocab_size)
        task = _task(section, config)
        kind, options = (
            model_class(transformers, task),
            {"dtype": torch.float32, "trust_remote_code": section.trust_remote_code},
        )
        if section.pretrained and torch.get_default_device().type != "meta":
            # By default it swaps in kernels from the hub: downloaded code, which cannot be traced or split.
            options |= {"use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
            with errors_only(transformers):
                revision = Repository(section.pretrained, section.revision).options
                module, report = kind.from_pretrained(section.pretrained, config=config, **options, **revision)
            _check_loaded(module, task, report)
        else:
            module = kind.from_config(config, **options)
    except InputError:
        raise
    except Exception as error:  # transformers and the hub's client have many kinds, all of them explained
        if "trust_remote_code" in str(error):
            raise InputError(
                "this model comes with code of its own. If you trust it, set model.trust_remote_code."
            ) from None
        raise InputError(f"transformers cannot make this model: {first_line(error)}") from None

    heads = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    blueprint = Blueprint(
        module,
        blocks=find_blocks(module),
        tensor_plan=tensor_plan_of(module),
        attention_heads=tuple(filter(None, heads)),
        attention_width=_attention_width(config) if task == "causal" else 0,
        new_head=_new_head(module, task),
        description={
            "config": json.loads(config.to_json_string(use_diff=False)),
            "task": task,
            "max_length": _max_length(config),
        },
    )
    return replace(blueprint, adapt=partial(_with_decoder_inputs, module)) if task == "seq2seq" else blueprint


def model_class(transformers: Any, task: Task) -> Any:
    return getattr(transformers, f"AutoModel{CLASS_ENDINGS[task]}")


def keeping_examples_apart(blueprint: Blueprint, length: int) -> Blueprint:
    """Only some models tell packed examples by their positions, and the others would mix them in silence."""
    module: Any = blueprint.module
    layer_types = set(getattr(module.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    window = getattr(module.config, "sliding_window", None) or length
    if layer_types or window < length or "position_ids" not in inspect.signature(module.forward).parameters:
        raise InputError("a mask cannot keep packed examples apart in this model. Set data.packing to false.")

    def with_mask(batch: Batch) -> Batch:
        seen = visible(None, batch.kwargs["position_ids"])
        assert seen is not None
        return replace(batch, kwargs=batch.kwargs | {"attention_mask": torch.where(seen, 0.0, -torch.inf)})

    return replace(blueprint, adapt=with_mask)


def _task(section: HuggingFace, config: Any) -> Task:
    stated = next(iter(config.architectures or ()), "")
    if section.task == "auto" and stated.endswith("ForMaskedLM"):
        raise InputError(f"this is a {stated}, which reads both ways. Set model.task, as to sequence_classification.")
    return section.task_for(config.architectures, is_encoder_decoder=config.is_encoder_decoder)


def _new_head(module: Any, task: Task) -> tuple[str, ...]:
    """A pooler lies within the base model, but many pretrained models come without one."""
    if not task.endswith("classification"):
        return ()
    named = {name: child for name, child in module.named_children() if child is not module.base_model}
    named[f"{module.base_model_prefix}.pooler"] = getattr(module.base_model, "pooler", None)
    return tuple(name for name, child in named.items() if child is not None and [*child.parameters()])


def _check_loaded(module: Any, task: Task, report: dict[str, Any]) -> None:
    """transformers would give what the files lack random values. That is right only for a classifier's own layers."""
    absent = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if absent := sorted(name for name in absent if not name.startswith(_new_head(module, task))):
        raise InputError(
            f"the pretrained weights have no `{absent[0]}` of the shape needed. Check model.task and model.config."
        )


def _max_length(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _attention_width(config: Any) -> int:
    """Zero for a mixture of experts as well, which uses only some of its weights on a token."""
    text = config.get_text_config()
    if not getattr(text, "num_attention_heads", 0) or getattr(text, "num_experts_per_tok", None):
        return 0
    return getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0)


def _configuration(transformers: Any, section: HuggingFace, data_vocab_size: int | None) -> Any:
    source = section.config if isinstance(section.config, str) else section.pretrained
    changes = dict(section.config) if isinstance(section.config, dict) else {}
    options = Repository(source or "", section.revision).options | {"trust_remote_code": section.trust_remote_code}
    if source:
        with errors_only(transformers):
            base = transformers.AutoConfig.from_pretrained(source, **options)
    elif (model_type := changes.pop("model_type")) in transformers.CONFIG_MAPPING:
        base = transformers.AutoConfig.for_model(model_type)
        changes = ({"vocab_size": data_vocab_size} if data_vocab_size else {}) | changes
    else:
        mend = did_you_mean(str(model_type), transformers.CONFIG_MAPPING.keys())
        raise InputError(f"transformers knows no model_type `{model_type}`.{mend}")

    # transformers would take a misspelt key in silence.
    known = {*base.to_dict(), *base.attribute_map, "attn_implementation", "num_labels", "decoder_start_token_id"}
    if unknown := [key for key in changes if key not in known]:
        raise InputError(f"a {base.model_type} configuration has no `{unknown[0]}`.{did_you_mean(unknown[0], known)}")
    with errors_only(transformers):  # it warns that a small vocabulary lacks the default special tokens
        if source:
            config = transformers.AutoConfig.from_pretrained(source, **options, **changes)
        else:
            config = transformers.AutoConfig.for_model(base.model_type, **changes)

    vocab_size = getattr(config.get_text_config(), "vocab_size", 0)
    if data_vocab_size and vocab_size < data_vocab_size:
        raise InputError(f"the model has {vocab_size:,} tokens, and the data {data_vocab_size:,}. Make them agree.")
    config.use_cache = False
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    return config


@contextmanager
def errors_only(transformers: Any) -> Iterator[None]:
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
