"""The built-in models in Hugging Face's terms: their configurations, and their tensors' names and shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from raytrain.config.schema.model import BuiltIn, Gpt, Llama, RopeScaling
from raytrain.core.errors import InputError
from raytrain.models import gpt, llama

_GPT_KEYS = {"layers": "n_layer", "heads": "n_head", "hidden": "n_embd", "ffn_hidden": "n_inner"}
_GPT_KEYS |= {"max_seq_len": "n_positions", "norm_eps": "layer_norm_epsilon"}
_LLAMA_KEYS = {"layers": "num_hidden_layers", "heads": "num_attention_heads", "kv_heads": "num_key_value_heads"}
_LLAMA_KEYS |= {"hidden": "hidden_size", "ffn_hidden": "intermediate_size", "max_seq_len": "max_position_embeddings"}
_LLAMA_KEYS |= {"norm_eps": "rms_norm_eps", "bias": "attention_bias", "pad_token_id": "pad_token_id"}
_COMMON_KEYS = {"vocab_size": "vocab_size", "tie_embeddings": "tie_word_embeddings"}
_GPT_DEFAULTS = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}
_LLAMA_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
_FUSED = ("query", "key", "value")


def architecture(theirs: Mapping[str, Any]) -> BuiltIn:
    """Refuses a configuration under which transformers would compute anything else."""
    kind, heads = theirs.get("model_type"), theirs.get("architectures") or ["ForCausalLM"]
    _require("model_type", kind, "gpt2", "llama", "mistral")
    if not str(heads[0]).endswith(("ForCausalLM", "LMHeadModel")):
        _require("architectures", heads[0])
    _require("quantization_config", theirs.get("quantization_config"), None)
    _require("auto_map", theirs.get("auto_map"), None)
    try:
        return _as_gpt(_GPT_DEFAULTS | dict(theirs)) if kind == "gpt2" else _as_llama(_LLAMA_DEFAULTS | dict(theirs))
    except (ValidationError, KeyError, TypeError, AttributeError):
        raise InputError("its config.json lacks sizes, or has impossible ones. Download or export it again.") from None


def _as_gpt(theirs: dict[str, Any]) -> Gpt:
    _require("activation_function", theirs.get("activation_function"), None, "gelu_new", "gelu_pytorch_tanh")
    _require("scale_attn_weights", theirs.get("scale_attn_weights"), None, True)
    for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads"):
        _require(key, theirs.get(key) or None, None)
    return Gpt(**{ours: theirs[key] for ours, key in (_GPT_KEYS | _COMMON_KEYS).items() if key in theirs})


def _as_llama(theirs: dict[str, Any]) -> Llama:
    rope = theirs.get("rope_parameters") or theirs.get("rope_scaling") or {}
    rope_type, head_width = (
        rope.get("rope_type") or rope.get("type"),
        theirs["hidden_size"] // theirs["num_attention_heads"],
    )
    _require("rope_type", rope_type, None, "default", "llama3")
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", theirs.get("partial_rotary_factor")), None, 1)
    _require("hidden_act", theirs.get("hidden_act"), None, "silu")
    _require("head_dim", theirs.get("head_dim"), None, head_width)
    _require("mlp_bias", bool(theirs.get("mlp_bias")), bool(theirs.get("attention_bias")))
    sizes = {ours: theirs[key] for ours, key in (_LLAMA_KEYS | _COMMON_KEYS).items() if key in theirs}
    if (sizes.get("pad_token_id") or 0) < 0:  # early Llama files have -1, which torch counts from the end
        sizes["pad_token_id"] += theirs["vocab_size"]
    if theirs["model_type"] == "mistral":
        _require("sliding_window", theirs.get("sliding_window", 4096), None)
    scaling = RopeScaling(**{key: rope[key] for key in RopeScaling.model_fields}) if rope_type == "llama3" else None
    return Llama(**sizes, rope_theta=rope.get("rope_theta") or theirs.get("rope_theta", 10000), rope_scaling=scaling)


def _require(key: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise InputError(f"no built-in model computes what its `{key}: {str(value)[:60]}` calls for. Use `type: hf`.")


def their_configuration(config: BuiltIn) -> dict[str, Any]:
    keys = (_GPT_KEYS if isinstance(config, Gpt) else _LLAMA_KEYS) | _COMMON_KEYS
    theirs = {key: getattr(config, ours) for ours, key in keys.items()}
    if isinstance(config, Gpt):
        return (
            theirs | {"model_type": "gpt2"} | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], config.dropout)
        )
    rope = {"rope_type": "llama3", **dict(config.rope_scaling)} if config.rope_scaling else {"rope_type": "default"}
    own = {"model_type": "llama", "mlp_bias": config.bias, "intermediate_size": llama.inner_width(config)}
    return theirs | own | {"rope_parameters": rope | {"rope_theta": config.rope_theta}}


@dataclass(frozen=True)
class Place:
    """Where Hugging Face keeps one of a built-in model's modules."""

    module: str
    is_transposed: bool = False
    third: int | None = None
    """GPT-2 has query, key and value in one layer."""

    def ours(self, stored: Tensor) -> Tensor:
        """A view, so that only what a rank then copies of it is read."""
        stored = stored.t() if self.is_transposed else stored
        return stored if self.third is None else stored.chunk(3)[self.third]


def their_place(config: BuiltIn, module: str) -> Place:
    names = gpt.HUGGING_FACE_NAMES if isinstance(config, Gpt) else llama.HUGGING_FACE_NAMES
    if not (block := re.fullmatch(r"blocks\.(\d+)\.(.+)", module)):
        return Place(names[module])
    theirs, layer = f"{names['blocks']}.{block[1]}.{names[block[2]]}", block[2].rpartition(".")[2]
    if isinstance(config, Llama):
        return Place(theirs)
    return Place(theirs, is_transposed="norm" not in layer, third=_FUSED.index(layer) if layer in _FUSED else None)


def their_tensors(config: BuiltIn, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`weights` are in the model's order. Hugging Face's GPT-2 always has biases."""
    parts: dict[str, list[Tensor]] = {}
    for name, weight in weights.items():
        module, _, attribute = name.rpartition(".")
        place = their_place(config, module)
        parts.setdefault(f"{place.module}.{attribute}", []).append(weight.t() if place.is_transposed else weight)
        if isinstance(config, Gpt) and not config.bias and not module.startswith(("embed", "head")):
            parts.setdefault(f"{place.module}.bias", []).append(weight.new_zeros(len(weight)))
    return {name: torch.cat(own, dim=-1) if own[1:] else own[0].contiguous() for name, own in parts.items()}
