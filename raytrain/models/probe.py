"""A small, fixed input on which two copies of a model can be compared."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema.model import Task
from raytrain.core.errors import InputError
from raytrain.core.text import first_line
from raytrain.models.hugging_face_config import max_length_of, setting
from raytrain.models.meta_device import standing_in
from raytrain.models.modes import evaluation_mode
from raytrain.tensors.batch import tensors_in
from raytrain.tensors.model_spec import ModelSpec

log = logging.getLogger(__name__)

_LENGTH = 16
_ROUNDING = 1e-4


def token_inputs(vocab_size: int, max_length: int | None) -> dict[str, Tensor]:
    length = min(_LENGTH, max_length or _LENGTH)
    return {"input_ids": torch.randint(vocab_size, (1, length), generator=torch.Generator().manual_seed(0))}


def hugging_face_inputs(config: Any, task: Task) -> dict[str, Tensor]:
    if task == "image_classification":
        size = setting(config, "image_size") or 64
        shape = (1, setting(config, "num_channels") or 3, *([size, size] if isinstance(size, int) else size))
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    inputs = token_inputs(config.get_text_config().vocab_size, max_length_of(config))
    if task == "causal":
        return inputs
    tokens = inputs["input_ids"]
    if config.is_encoder_decoder and isinstance(end := setting(config, "eos_token_id"), int):
        tokens[:, -1] = end  # BART and T5 classify a text by its end token
    inputs["attention_mask"] = torch.ones_like(tokens)
    return inputs | ({"decoder_input_ids": tokens.clone()} if task == "seq2seq" else {})


def with_probe_tried(spec: ModelSpec, *, must_be_causal: bool) -> ModelSpec:
    """Once the model is spread over the ranks, a probe that it rejects would end the run. So such a one is dropped."""
    if spec.has_sound_probe or not spec.probe_inputs:
        return spec
    inputs, is_language_model = spec.probe_inputs(), spec.description["task"] == "causal"
    if must_be_causal := must_be_causal and is_language_model:
        tokens = inputs["input_ids"]
        half = tokens.size(1) // 2
        inputs = {"input_ids": torch.cat([tokens, torch.cat([tokens[:, :half], tokens[:, half:] // 2], 1)])}
    try:
        with torch.no_grad(), standing_in(spec), evaluation_mode(spec.module):
            logits = tensors_in(spec.module(**inputs))[0]
    except Exception as error:  # if it fails on the data too, the first step says so
        log.info("checkpoints will hold no outputs, since the model rejects the probe: %s", first_line(error))
        return replace(spec, probe_inputs=None)
    if must_be_causal and (logits[0, :half] - logits[1, :half]).norm() > _ROUNDING * logits[0, :half].norm():
        raise InputError(
            "model: it reads later tokens too, so it would see the ones that it is to predict. "
            "Make it causal in model.config, as with `is_causal: true` or `is_decoder: true`."
        )
    return spec
