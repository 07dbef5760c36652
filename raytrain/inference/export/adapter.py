"""LoRA's adapters alone, as peft loads them onto the pretrained model."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from raytrain.config.schema.model import FromHub, Gpt, Lora
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository, import_extra
from raytrain.inference.export.checking import as_published, difference, logits, probe, round_weights
from raytrain.inference.trained import TrainedModel
from raytrain.models.conversion import their_tensors
from raytrain.models.hugging_face import quietly
from raytrain.models.lora import adapted_layers, adapted_stacks, alpha_of
from raytrain.models.peft_files import PREFIX, WEIGHTS, layer_pairs, stack_pairs
from raytrain.tensors.lazy_weight import values_of
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import ModuleTensors, is_within

_TASKS = {
    "causal": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "sequence_classification": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
    "embedding": "FEATURE_EXTRACTION",
}


def write_adapter(trained: TrainedModel, folder: Path, dtype: torch.dtype) -> float:
    section, lora = trained.experiment.model, trained.lora
    if not lora or not isinstance(section, FromHub) or not section.pretrained:
        raise InputError("--adapter needs a run with model.lora on a pretrained model. Export the whole model instead.")
    peft, transformers = (import_extra(name, "An adapter") for name in ("peft", "transformers"))
    spec, base = trained.lazy(), Repository(section.pretrained, section.revision)
    if spec.quantized:  # it is checked on the base as that is published
        (spec := replace(trained.outline(), frozen_base={})).lazy()
    model: Any = spec.module
    round_weights(model, (name for name, weight in model.named_parameters() if weight.requires_grad), dtype)
    expected = logits(model, inputs := probe(spec))

    with torch.no_grad():
        pairs, whole = layer_pairs(model, trained.built_in), _trained_in_full(trained, spec)
        halves = {
            f"{name}.lora_{side}.weight": tensor
            for name, pair in (pairs | stack_pairs(model)).items()
            for side, tensor in zip("AB", pair, strict=True)
        }
        values = {
            PREFIX + name: values_of(tensor).to(dtype, copy=True).contiguous()
            for name, tensor in (halves | whole).items()
        }
    save_file(values, folder / WEIGHTS)
    ranks = {name: len(down) for name, (down, _) in pairs.items()}
    peft.LoraConfig(
        base_model_name_or_path=base.name,
        revision=base.options.get("revision"),
        modules_to_save=_outermost(spec, whole) or None,
        **_settings(trained, model, lora, ranks),
    ).save_pretrained(str(folder))

    # As its users will load it: on the pretrained model as it is published, told only of a new head or new tokens.
    config = trained.description.get("config", {})
    changed = {"attn_implementation": config["attn_implementation"]} if "attn_implementation" in config else {}
    changed |= {"num_labels": model.config.num_labels} if spec.new_head else {}
    changed |= {key: value for key, value in trained.description.get("head", {}).items() if key == "pad_token_id"}
    grows = trained.description.get("grows")
    grown_to = len(model.get_submodule(spec.vocabulary_layers[0]).weight) if grows else None
    with quietly(transformers), warnings.catch_warnings(action="ignore"):
        pretrained = as_published(trained, base.name, revision=base.revision, config=changed or None, grown_to=grown_to)
        adapted = peft.PeftModel.from_pretrained(pretrained, folder)
        found = logits(adapted, inputs)
    hint = " An adapter carries neither other weights nor changes of model.config. Export the whole model instead."
    return difference(found, expected, f"the adapter on {base.name}", hint)


def _settings(trained: TrainedModel, model: Any, lora: Lora, ranks: dict[str, int]) -> dict[str, Any]:
    wider = {name: rank for name, rank in ranks.items() if rank != lora.rank}
    stacks = [f"{name}.{matrix}" for name, _, matrix in adapted_stacks(model)]
    return {
        "task_type": _TASKS.get(trained.description.get("task", "causal")),
        "r": lora.rank,
        "lora_alpha": alpha_of(lora),
        "lora_dropout": 0.0 if stacks else lora.dropout,  # peft refuses it beside experts
        "rank_pattern": wider,
        "alpha_pattern": {name: alpha_of(lora) * rank / lora.rank for name, rank in wider.items()},
        "target_modules": list(ranks),
        "target_parameters": stacks or None,
        "fan_in_fan_out": isinstance(trained.built_in, Gpt)
        or any(one.fan_in_fan_out for _, one in adapted_layers(model)),
        "inference_mode": True,
    }


def _trained_in_full(trained: TrainedModel, spec: ModelSpec) -> dict[str, Tensor]:
    """By Hugging Face's names. peft makes a copy of a tied weight for each of its places."""
    tensors, kept = ModuleTensors(spec.module), spec.module.state_dict().keys()
    names = (alias for name in tensors.within(spec.trained_in_full) for alias in tensors.aliases[name])
    own = {alias: tensors[alias] for alias in names if alias in kept}
    return their_tensors(trained.built_in, own) if trained.built_in else own


def _outermost(spec: ModelSpec, whole: dict[str, Tensor]) -> list[str]:
    """The modules that hold those tensors."""
    heads = list(spec.new_head)
    layers = dict.fromkeys(name.rpartition(".")[0] for name in whole if not any(is_within(name, one) for one in heads))
    return heads + [name for name in layers if not any(is_within(name, other) for other in layers if other != name)]
