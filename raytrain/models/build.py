"""From an experiment's `model` section to a model spec."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn

from raytrain.config.plan import DataSummary
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import BuiltIn, HuggingFace, Llama, Pretrained, Transformer
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.models import gpt, llama
from raytrain.models.frozen_base import with_frozen_base
from raytrain.models.hugging_face import hugging_face_model
from raytrain.models.hugging_face_packing import with_document_attention
from raytrain.models.lora import with_adapters
from raytrain.models.meta_device import without_weights
from raytrain.models.modes import with_batch_norms
from raytrain.models.peft_files import PeftAdapter, place_of
from raytrain.models.pretrained import PretrainedWeights, built_in_for, generation_config_of
from raytrain.models.probe import token_inputs
from raytrain.models.structure import find_blocks, find_chain
from raytrain.tensors.batch import Batch
from raytrain.tensors.devices import seed_generators
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import ModuleTensors

_BUILT_IN: dict[str, tuple[type[nn.Module], dict[str, str]]] = {
    "gpt": (gpt.GptModel, gpt.TENSOR_PLAN),
    "llama": (llama.LlamaModel, llama.TENSOR_PLAN),
}


def model_for(experiment: Experiment, data: DataSummary) -> ModelSpec:
    return build_model(experiment, data.vocab_size, head=data.head)


def frozen_model_for(experiment: Experiment) -> ModelSpec:
    """The loss's teacher or reference."""
    return build_model(experiment.with_frozen_model(), None)


def build_model(
    experiment: Experiment, data_vocab_size: int | None, *, grows: bool = False, head: Mapping[str, Any] | None = None
) -> ModelSpec:
    """A user's model comes with its initial weights. Any other has its parameters on the meta device, if it can.

    A pretrained one `grows` to the data's vocabulary, as it does for data that adds tokens.
    `head` is what the data decides of its configuration.
    """
    section, data = experiment.model, experiment.data
    config = built_in_for(section) if isinstance(section, Pretrained) else section
    grows = (grows or data.adds_tokens) and bool(getattr(section, "pretrained", None))
    if isinstance(config, BuiltIn):
        spec = _built_in(config, experiment, data_vocab_size, grows)
    elif isinstance(config, HuggingFace):
        config = config.model_copy(update={"task": experiment.task or config.task})
        spec = hugging_face_model(config, data_vocab_size, experiment.seed, grows=grows, head=head)
        may_be_joined = any([data.is_padded, data.needs_loss, experiment.generations, experiment.parallel.context != 1])
        spec = with_document_attention(
            spec, packed_length=data.packed_length, may_be_joined=may_be_joined, dropout=experiment.loss.allows_dropout
        )
    else:
        spec = _user_model(config, experiment.seed)
        if data.packed_length and "position_ids" not in inspect.signature(spec.module.forward).parameters:
            raise InputError("it takes no `position_ids`, by which it must keep packed examples apart. Do not pack.")
    described: dict[str, Any] = {"grows": True} if grows else {}
    if lora := config.lora:
        built_in, adapter = config if isinstance(config, BuiltIn) else None, lora.pretrained and PeftAdapter(lora)
        lora = adapter.settings() if adapter else lora
        in_full = spec.vocabulary_layers if grows else ()
        spec = with_adapters(spec, lora, experiment.seed, partial(_names_of, built_in), in_full)
        spec = adapter.given_to(spec, built_in) if adapter else spec
        described["lora"] = lora.model_dump()
    _freeze(spec.module, config.freeze)
    spec = with_frozen_base(spec, quantize=getattr(section, "quantize", None))
    spec = with_batch_norms(spec, may_freeze=experiment.train.batch_statistics == "global")
    if isinstance(section, UserCode):
        return spec
    described["generation_config"] = generation_config_of(experiment)
    return replace(spec, description={**spec.description, **described})


def _names_of(built_in: BuiltIn | None, module: str) -> list[str]:
    with suppress(KeyError):  # Hugging Face's model has no module that corresponds to it
        return [module, place_of(built_in, module).module]
    return [module]


def _freeze(module: nn.Module, patterns: list[str]) -> None:
    tensors = ModuleTensors(module)
    for pattern in patterns:
        if not (found := tensors.weights_matching(pattern)):
            raise InputError(f"model.freeze: {tensors.no_match(pattern)}")
        for name in found:
            tensors[name].requires_grad_(False)


def _built_in(config: BuiltIn, experiment: Experiment, data_vocab_size: int | None, grows: bool) -> ModelSpec:
    vocab_size = config.vocab_size or data_vocab_size
    vocabulary_layers = ("embed" if isinstance(config, Llama) else "embed.tokens", "head")
    if grown := vocabulary_layers if grows else ():
        vocab_size = max(vocab_size or 0, data_vocab_size or 0)
    length = config.max_seq_len or experiment.data.sequence_length
    assert vocab_size and length
    if isinstance(config, Llama) and (config.pad_token_id or 0) >= vocab_size:
        raise InputError(f"its pad_token_id lies past the vocabulary of {vocab_size:,}. Lower or remove it.")
    weights = PretrainedWeights(experiment.model, config, grown) if isinstance(experiment.model, Pretrained) else None
    if weights and config.tie_embeddings and weights.has_own_head():
        config = config.model_copy(update={"tie_embeddings": False})
    architecture, tensor_plan = _BUILT_IN[config.type]
    with without_weights():
        module = architecture(config, vocab_size, length)
    blocks = tuple(f"blocks.{layer}" for layer in range(config.layers))
    shapes = {name: weight.shape for name, weight in module.named_parameters()}
    sizes = config.model_dump() | {"vocab_size": vocab_size, "max_seq_len": length}
    return ModelSpec(
        module,
        weights or partial(_initial_value, config, experiment.seed),
        stored_dtypes=weights.stored_dtypes(shapes) if weights else {},
        blocks=blocks,
        vocabulary_layers=vocabulary_layers,
        chain=("embed", *blocks, "norm", "head"),
        tensor_plan=tensor_plan,
        attention_heads=(config.heads, getattr(config, "kv_heads", None) or config.heads),
        attention_width=config.layers * config.hidden,
        adapt=_with_documents,
        probe_inputs=partial(token_inputs, vocab_size, length),
        description={"built_in": sizes, "task": "causal", "max_length": length},
        output_layer="head",
        is_traceable=False,
        uses_all_weights=True,
        is_capturable=True,
        keeps_samples_apart=True,
        draws_only_in_dropout=True,
        has_document_attention=not (config.dropout and experiment.loss.allows_dropout),
        has_attention_hook=True,
        has_sound_probe=True,
    )


def _with_documents(batch: Batch) -> Batch:
    if batch.documents is None or "attention_mask" in batch.kwargs:
        return batch
    return replace(batch, kwargs=batch.kwargs | {"documents": batch.documents})


def _initial_value(config: Transformer, seed: int, name: str, shape: Size) -> Tensor:
    """GPT-2's initialisation. Each matrix has a seed of its own, so a rank can make just those that it holds."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
    writes_to_residual = name.endswith((".out.weight", ".down.weight"))
    std = config.init_std / math.sqrt(2 * config.layers) if writes_to_residual else config.init_std
    return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def _user_model(config: UserCode, seed: int) -> ModelSpec:
    usercode.resolve(config.type)  # importing it may draw random numbers too
    seed_generators(seed)
    module = usercode.call(config.type, config.args)
    if not isinstance(module, nn.Module):
        raise InputError(f"{config.type} returned a {type(module).__name__}. Return a torch.nn.Module.")
    for parameter in module.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()  # 16-bit weights would swallow small updates
    return ModelSpec(module, blocks=find_blocks(module), chain=find_chain(module))
