"""Keeping the documents of a packed row apart in a `transformers` model."""

import inspect
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raytrain.core.errors import InputError
from raytrain.core.text import first_line
from raytrain.models.document_attention import attention_of, document_mask
from raytrain.models.meta_device import is_outlining, standing_in
from raytrain.models.modes import evaluation_mode
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec

log = logging.getLogger(__name__)

_IMPLEMENTATION = "raytrain_documents"
_ROUNDING, _PROBED_WINDOW = 1e-4, 3


def with_document_attention(spec: ModelSpec, *, packed_length: int, may_be_joined: bool, dropout: bool) -> ModelSpec:
    """Only where it gains: for packed rows, for those that raytrain may join, and in place of a window's mask."""
    module: Any = spec.module
    text = module.config.get_text_config()
    if _may_be_packed(spec, text, packed_length or math.inf):
        if _takes_attention_functions(module) and (packed_length or may_be_joined or _window(text)):
            _register()
            text._attn_implementation = _IMPLEMENTATION
            rates = [rate for key, rate in text.to_dict().items() if "att" in key and "drop" in key]
            adapt = _with_documents if packed_length else partial(_with_documents_if_plain, _window(text))
            promises = {"has_document_attention": not (dropout and any(rates)), "has_attention_hook": True}
            if _keeps_documents_apart(changed := replace(spec, adapt=adapt, **promises)):  # type: ignore[arg-type]
                return changed
            text._attn_implementation = "sdpa"
        if packed_length and _keeps_documents_apart(changed := replace(spec, adapt=partial(_with_dense_masks, text))):
            return changed
    if packed_length:
        raise InputError("a mask cannot keep packed examples apart in this model. Set data.packing to false.")
    return spec


def _may_be_packed(spec: ModelSpec, text: Any, length: float) -> bool:
    """LongRoPE turns all of a microbatch's positions by other angles once one of them is high enough."""
    rope = getattr(text, "rope_parameters", None) or {}
    switches = rope.get("rope_type") == "longrope" and length > rope["original_max_position_embeddings"]
    has_other_layers = _layer_types(text) - {"full_attention", "sliding_attention"}
    takes_positions = "position_ids" in inspect.signature(spec.module.forward).parameters
    return spec.description["task"] == "causal" and takes_positions and not has_other_layers and not switches


def _window(text: Any) -> int | None:
    return getattr(text, "sliding_window", None) or None


def _layer_types(text: Any) -> set[str]:
    return set(getattr(text, "layer_types", None) or ())


def _keeps_documents_apart(spec: ModelSpec) -> bool:
    """A layer other than attention may reach across tokens, or count their places from the start of the row."""
    if is_outlining():
        return True  # the workers find out
    assert spec.probe_inputs
    tokens = spec.probe_inputs()["input_ids"]
    half = tokens.size(1) // 2
    positions = torch.cat([torch.arange(half), torch.arange(tokens.size(1) - half)])[None]
    inputs = {"input_ids": tokens, "position_ids": positions}
    packed = Batch(1, (), inputs, None, documents=torch.tensor([[0, half]]))
    try:
        with torch.no_grad(), standing_in(spec), evaluation_mode(spec.module), _narrow_window(spec.module):
            alone = spec.module(input_ids=tokens[:, half:]).logits
            together = spec.module(**spec.adapt(packed).kwargs).logits
    except Exception as error:  # if it fails on its usual inputs too, the first step says so
        log.info("the model rejects packed examples: %s", first_line(error))
        return False
    return bool((together[:, half:] - alone).norm() <= _ROUNDING * alone.norm())


@contextmanager
def _narrow_window(module: Any) -> Iterator[None]:
    """Narrow enough to show on the probe. Some models put their window in the mask, and do not tell the function."""
    window = _window(text := module.config.get_text_config())
    holders = [one for one in (text, *module.modules()) if window and getattr(one, "sliding_window", None) == window]
    for holder in holders:
        holder.sliding_window = _PROBED_WINDOW
    try:
        yield
    finally:
        for holder in holders:
            holder.sliding_window = window


def _takes_attention_functions(module: Any) -> bool:
    """One that supports flash attention needs no more of a mask than documents and a window.

    transformers documents these attributes for those who write models, and has no public way to ask.
    """
    is_sdpa = module.config.get_text_config()._attn_implementation == "sdpa"
    return is_sdpa and module._supports_attention_backend and module._supports_flash_attn


def _with_documents(batch: Batch) -> Batch:
    """A mask of four axes reaches the attention function as it is. So the documents travel as one, of integers."""
    if batch.documents is None:
        return batch
    lines = batch.documents if batch.documents.ndim == 3 else batch.documents[:, None]
    return replace(batch, kwargs=batch.kwargs | {"attention_mask": lines[:, None]})


def _with_documents_if_plain(window: int | None, batch: Batch) -> Batch:
    """Any other input of a user's, such as an image, may bear on the mask that the model makes."""
    if batch.kwargs.keys() - {"input_ids", "position_ids"}:
        return batch
    if batch.documents is None and window and batch.tokens() > window * batch.row_count:
        batch = replace(batch, documents=batch.input_tensors()[0].new_zeros((batch.row_count, 1), dtype=torch.int64))
    return _with_documents(batch)


def _with_dense_masks(text: Any, batch: Batch) -> Batch:
    """A model with layers of both types takes a mask for each."""
    if (documents := batch.documents) is None:
        return batch
    windows = {kind: _window(text) if kind == "sliding_attention" else None for kind in sorted(_layer_types(text))}
    masks = {
        kind: torch.where(document_mask(documents, batch.tokens() // batch.size, window), 0.0, -torch.inf)
        for kind, window in (windows or {"": _window(text)}).items()
    }
    return replace(batch, kwargs=batch.kwargs | {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1]})


def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, partial(_attention, AttentionInterface()["sdpa"]))
    AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def _attention(
    sdpa: Any, layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is None or attention_mask.dtype != torch.int64:
        return sdpa(layer, query, key, value, attention_mask, **options)
    window, scale, dropout = options.get("sliding_window"), options.get("scaling"), options.get("dropout", 0.0)
    documents = attention_mask[:, 0].squeeze(1)
    mixed = attention_of(layer)(query, key, value, documents, window=window, scale=scale, dropout=dropout)
    return mixed.contiguous(), None
