"""Conversations to train on, and tiny pretrained models to start from."""

import json
from pathlib import Path

import torch

from raytrain.data.text.making import as_fast
from raytrain.data.text.tokenizers import PlainTokenizer
from tests.support.experiments import experiment

PAIRS = [("red?", "fire"), ("and blue?", "the sky"), ("green", "grass"), ("what is white?", "snow")]
CHATML = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


def on_chats(*overrides, rows=None, model=None, **settings):
    rows = rows or [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"type": "chat", "path": "chats.jsonl", "seq_len": 64, "val_fraction": 0, "shuffle": False} | settings
    return experiment(*overrides, model=model or {"type": "llama", "layers": 2, "hidden": 32}, data=data)


def tiny_pretrained(model_type, folder="pretrained", dtype=torch.float32, kind="AutoModelForCausalLM", **changes):
    """With weights that are large enough for any mix-up to show, and a tokenizer that puts a start token first."""
    import transformers

    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32, "vocab_size": 258}
    sizes |= {"bos_token_id": 257, "eos_token_id": 256, "max_position_embeddings": 96}
    if model_type == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(model_type, **sizes | changes))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)

    for name, content in as_fast(PlainTokenizer(PlainTokenizer.files_for(None)), with_end=True).items():
        Path(folder, name).write_text(content)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, bos_token="<s>", add_bos_token=True)
    tokenizer.save_pretrained(folder)
    return folder
