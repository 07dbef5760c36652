"""Untouched `transformers` models."""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.schema.loss import CrossEntropy, Loss
from raytrain.config.schema.model import CLASS_ENDINGS, HuggingFace, Task
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.hub import Repository, import_extra, raise_if_download_failed
from raytrain.core.quiet import environment
from raytrain.core.text import first_line
from raytrain.models.embeddings import embedding_settings
from raytrain.models.experts import mixture_of
from raytrain.models.hugging_face_config import chosen_kernels, configuration_of, max_length_of, setting
from raytrain.models.hugging_face_weights import HuggingFaceWeights, UnmappableError, lack_of
from raytrain.models.meta_device import is_outlining, parameters_on_meta
from raytrain.models.probe import hugging_face_inputs
from raytrain.models.structure import find_blocks
from raytrain.models.tensor_plans import tensor_plan_of
from raytrain.tensors.batch import IGNORE, Batch, leaves_of
from raytrain.tensors.devices import seed_generators
from raytrain.tensors.model_spec import ModelSpec


def hugging_face_model(
    section: HuggingFace, data_vocab_size: int | None, seed: int, *, grows: bool, head: Mapping[str, Any] | None = None
) -> ModelSpec:
    """If it `grows`, its vocabulary is made as large as the data's."""
    transformers = import_extra("transformers", "`type: hf`")
    with _explained(), quietly(transformers):
        config = configuration_of(transformers, section, data_vocab_size, grows=grows)
        _fit_to_data(config, section, head or {})
        task, kernels = _task(section, config), chosen_kernels(config)
        spec = _with_weights(model_class(transformers, task), section, config, task, seed, grows)
    module = spec.module
    if section.pretrained and isinstance(section.config, dict) and section.config.get("tie_word_embeddings"):
        _check_is_tied(module)

    text = config.get_text_config()
    stored = json.loads(config.to_json_string(use_diff=False)) | kernels | {"_name_or_path": ""}
    mixture = mixture_of(module, has_chosen_kernel="experts_implementation" in kernels)
    blocks = find_blocks(module)
    spec = replace(
        spec,
        blocks=blocks,
        mixture=mixture,
        tensor_plan=tensor_plan_of(module, blocks),
        attention_heads=_head_counts(text),
        attention_width=_attention_width(text) if task == "causal" else 0,
        new_head=_new_head(module, task),
        vocabulary_layers=_vocabulary_layers(module),
        probe_inputs=partial(hugging_face_inputs, config, task),
        description={
            "config": stored,
            "task": task,
            "max_length": max_length_of(config),
            "processor_configs": processor_configs_of(section, task, config.sub_configs),
            **(embedding_settings(section) if task == "embedding" else {}),
        },
    )
    return replace(spec, adapt=partial(_with_decoder_inputs, module)) if task == "seq2seq" else spec


def readable_length(section: HuggingFace) -> int | None:
    """The most tokens that it reads, from its configuration alone."""
    transformers = import_extra("transformers", "`type: hf`")
    with _explained(), quietly(transformers):
        return max_length_of(configuration_of(transformers, section, None))


def processor_configs_of(section: HuggingFace, task: Task, config_keys: Container[str]) -> dict[str, Any]:
    """Those of a pretrained model that reads images. Its export is of no use without them."""
    if not section.pretrained or (task != "image_classification" and "vision_config" not in config_keys):
        return {}
    return Repository(section.pretrained, section.revision).processor_configs()


def _with_weights(kind: Any, section: HuggingFace, config: Any, task: Task, seed: int, grows: bool) -> ModelSpec:
    options = {"dtype": torch.float32, "trust_remote_code": section.trust_remote_code}
    repository = Repository(section.pretrained, section.revision) if section.pretrained else None
    try:
        if section.trust_remote_code and getattr(config, "auto_map", None):
            raise UnmappableError("it has code of its own, which may load them in its own way")
        seed_generators(seed)
        with parameters_on_meta():
            module = kind.from_config(config, **options)
        grown = _vocabulary_layers(module) if grows else ()
        weights = HuggingFaceWeights(module, repository, seed, new=_new_head(module, task), grown=grown)
        return ModelSpec(module, weights, stored_dtypes=weights.stored_dtypes)
    except UnmappableError as error:
        reason = str(error)
    seed_generators(seed)
    if not repository or is_outlining():
        return ModelSpec(kind.from_config(config, **options), built_whole_because=reason)
    options |= repository.options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    module, report = kind.from_pretrained(repository.name, config=config, **options)
    _check_loaded(module, task, report)
    return ModelSpec(module, built_whole_because=reason)


def _check_is_tied(module: Any) -> None:
    if has_own_head(module):
        raise InputError("`tie_word_embeddings` would discard its head, which differs from its embedding. Remove it.")


def _vocabulary_layers(module: Any) -> tuple[str, ...]:
    layers = []
    with suppress(NotImplementedError):  # it reads no tokens
        layers = [module.get_input_embeddings(), module.get_output_embeddings()]
    return tuple(name for name, layer in module.named_modules() if any(layer is one for one in layers))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:  # transformers and the hub's client have many kinds, all of them explained
        raise_if_download_failed(error, "The model")
        if "trust_remote_code" in str(error):
            raise InputError(
                "this model comes with code of its own. If you trust it, set model.trust_remote_code."
            ) from None
        cause = error.__cause__ if isinstance(error.__cause__, TypeError | ValueError) else error
        raise InputError(f"transformers cannot make this model: {first_line(cause)}") from None


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Keep transformers from warning, from swapping in the hub's kernels, and from having the hub convert weights."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with environment({"USE_HUB_KERNELS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def has_own_head(module: Any) -> bool:
    """transformers leaves a head untied if the files hold one that differs, whatever the configuration says."""
    head = module.get_output_embeddings()
    return head is not None and head.weight is not module.get_input_embeddings().weight


def model_class(transformers: Any, task: Task) -> Any:
    return getattr(transformers, f"AutoModel{CLASS_ENDINGS[task]}")


def with_problem_type(spec: ModelSpec, loss: Loss, first_labels: Callable[[], Any]) -> ModelSpec:
    """Note which loss a classifier has. Where its configuration does not say, transformers goes by the labels."""
    task = spec.description.get("task")
    if not isinstance(loss, CrossEntropy) or task not in ("sequence_classification", "image_classification"):
        return spec
    config: Any = spec.module.config
    problem_type = config.problem_type or ("regression" if config.num_labels == 1 else None)
    if not problem_type:
        labels = first_labels()
        is_multi_label = isinstance(labels, Tensor) and (labels.is_floating_point() or labels[0].numel() > 1)
        problem_type = "multi_label_classification" if is_multi_label else "single_label_classification"
    return replace(spec, description={**spec.description, "problem_type": problem_type})


def _fit_to_data(config: Any, section: HuggingFace, head: Mapping[str, Any]) -> None:
    if names := head.get("labels"):
        stated = section.config if isinstance(section.config, dict) else {}
        if key := next((key for key in ("id2label", "label2id", "problem_type") if key in stated), None):
            raise InputError(f"`{key}` follows from the data. Remove it from model.config.")
        if stated.get("num_labels", len(names)) != len(names):
            raise InputError(f"the data needs {len(names):,} outputs. Remove `num_labels` from model.config.")
        config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
        config.problem_type = head["problem_type"]
    if "pad_token_id" in head:  # by it, a classifier that reads from left to right finds a text's end
        config.pad_token_id = config.get_text_config().pad_token_id = head["pad_token_id"]


def _task(section: HuggingFace, config: Any) -> Task:
    stated = next(iter(config.architectures or ()), "")
    if config.model_type.endswith("_assistant"):
        raise InputError(
            "this is a draft model, which reads another model's states and no tokens. Name that other one."
        )
    if section.task == "embedding" and config.is_encoder_decoder:
        raise InputError("an encoder-decoder model gives no embeddings. Name an encoder, or a decoder.")
    if section.task == "auto" and stated.endswith("ForMaskedLM"):
        raise InputError(f"this is a {stated}, which reads both ways. Set model.task, as to sequence_classification.")
    return section.task_for(config.architectures, is_encoder_decoder=config.is_encoder_decoder)


def _new_head(module: Any, task: Task) -> tuple[str, ...]:
    """A pooler lies within the base model, but many pretrained models come without one."""
    if task == "embedding":
        return ("pooler",) if isinstance(getattr(module, "pooler", None), nn.Module) else ()
    if not task.endswith("classification"):
        return ()
    named = {name: child for name, child in module.named_children() if child is not module.base_model}
    named[f"{module.base_model_prefix}.pooler"] = getattr(module.base_model, "pooler", None)
    return tuple(name for name, child in named.items() if child is not None and [*child.parameters()])


def _check_loaded(module: Any, task: Task, report: dict[str, Any]) -> None:
    """transformers would give what the files lack random values. That is right only for a classifier's own layers."""
    absent = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if absent := sorted(name for name in absent if not name.startswith(_new_head(module, task))):
        raise InputError(lack_of(absent[0]))


def _head_counts(text: Any) -> tuple[int, ...]:
    """A model whose stages differ, such as Swin, states a list."""
    stated = (getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    return tuple(filter(None, leaves_of(list(stated))))


def _attention_width(text: Any) -> int:
    """Zero for a mixture of experts as well, which uses only some of its weights on a token."""
    if not getattr(text, "num_attention_heads", 0) or getattr(text, "num_experts_per_tok", None):
        return 0
    return getattr(text, "num_hidden_layers", 0) * getattr(text, "hidden_size", 0)


def _with_decoder_inputs(module: Any, batch: Batch) -> Batch:
    """The decoder reads the labels, shifted right. The model would do that itself only to compute its own loss."""
    if "decoder_input_ids" in batch.kwargs:
        return batch
    if batch.target is None:
        raise InputError("An encoder-decoder model needs `labels` or `decoder_input_ids` in its samples.")
    shift = getattr(module, "prepare_decoder_input_ids_from_labels", partial(_shifted_right, module.config))
    return replace(batch, kwargs=batch.kwargs | {"decoder_input_ids": shift(batch.target)})


def _shifted_right(config: Any, labels: Tensor) -> Tensor:
    """For models that keep their way of shifting to themselves, such as NLLB's."""
    shifted = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return shifted.where(shifted != IGNORE, setting(config, "pad_token_id"))
