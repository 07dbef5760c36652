"""How tensor parallelism splits `transformers` models: by their own plan, or by one for a family that ships none."""

from typing import Any

_THEIR_STYLES = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "column_gather",
    "rowwise_split_input": "row_split",
    "embedding_rowwise": "embedding",
    "replicated_with_grad_allreduce": "partial",
}

# GPT-2 has queries, keys and values in one layer, and T5 a table of biases for all heads. So their attention's weights
# are split, and its heads are not.
_GPT2 = {
    "wte": "embedding",
    "h.*.attn.c_attn": "column_gather",
    "h.*.attn.c_proj": "row_split",
    "h.*.mlp.c_fc": "column",
    "h.*.mlp.c_proj": "row",
}
_T5 = {
    "shared": "embedding",
    **{f"*.block.*.layer.*.*Attention.{name}": "column_gather" for name in "qkv"},
    "*.block.*.layer.*.*Attention.o": "row_split",
    "*.block.*.layer.*.DenseReluDense.wi*": "column",
    "*.block.*.layer.*.DenseReluDense.wo": "row",
}
_BERT = {
    "embeddings.word_embeddings": "embedding",
    "encoder.layer.*.attention.self": "input",
    **{f"encoder.layer.*.attention.self.{name}": "column" for name in ("query", "key", "value")},
    "encoder.layer.*.attention.output.dense": "row",
    "encoder.layer.*.intermediate.dense": "column",
    "encoder.layer.*.output.dense": "row",
}
_DISTILBERT = {
    "embeddings.word_embeddings": "embedding",
    **{f"transformer.layer.*.attention.{name}_lin": "column" for name in "qkv"},
    "transformer.layer.*.attention.out_lin": "row",
    "transformer.layer.*.ffn.lin1": "column",
    "transformer.layer.*.ffn.lin2": "row",
}
_OF_BASE_MODELS = {
    "gpt2": _GPT2,
    "t5": _T5,
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": _DISTILBERT,
}


def tensor_plan_of(module: Any) -> dict[str, str]:
    """Empty if none is known. A guess could compute something else, since models may read their layers' weights."""
    if module.tp_plan:
        return {pattern: _THEIR_STYLES.get(style, style) for pattern, style in module.tp_plan.items()}
    if not (plan := _OF_BASE_MODELS.get(module.config.model_type)):
        return {}
    prefix = "" if module.base_model is module else f"{module.base_model_prefix}."
    return {prefix + pattern: style for pattern, style in plan.items()} | {"lm_head": "column_gather"}
