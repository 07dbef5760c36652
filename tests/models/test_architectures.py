"""The built-in models compute what transformers' do."""

import torch
import transformers

from raytrain.config.schema.model import Llama
from raytrain.models.llama import LlamaModel
from tests.support.experiments import LLAMA, experiment
from tests.support.reference import initial_model

TOKENS = torch.randint(101, (2, 17), generator=torch.Generator().manual_seed(0))


def scrambled(model):
    """Initial biases and norm weights are too regular to show a mix-up."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def renamed(name, pairs):
    for ours, theirs in pairs.items():
        name = name.replace(ours, theirs)
    return name


def test_gpt_is_gpt2():
    ours = scrambled(initial_model(experiment()))
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=101, n_positions=17, n_embd=32, n_layer=4, n_head=4)
    ).eval()
    names = {"embed.tokens": "wte", "embed.positions": "wpe", "blocks": "h", "attention_norm": "ln_1"}
    names |= {"mlp_norm": "ln_2", "norm": "ln_f", "attention.out": "attn.c_proj", "up": "c_fc", "down": "c_proj"}
    state = {renamed(name, names): w.t() if "blocks" in name else w for name, w in ours.named_parameters()}
    for layer in range(4):
        for kind in ("weight", "bias"):
            parts = [state.pop(f"h.{layer}.attention.{part}.{kind}") for part in ("query", "key", "value")]
            state[f"h.{layer}.attn.c_attn.{kind}"] = torch.cat(parts, dim=-1)
    theirs.transformer.load_state_dict(state)
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits)


def test_llama_is_llama():
    ours = scrambled(initial_model(experiment(*LLAMA)))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 101}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5)
    theirs = transformers.LlamaForCausalLM(config).eval()
    names = {
        "embed": "embed_tokens",
        "blocks": "layers",
        "attention_norm": "input_layernorm",
        "attention.": "self_attn.",
    }
    names |= {"mlp_norm": "post_attention_layernorm", "query": "q_proj", "key": "k_proj", "value": "v_proj"}
    names |= {"out": "o_proj", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    state = {f"model.{renamed(name, names)}": weight for name, weight in ours.named_parameters()}
    state["lm_head.weight"] = state.pop("model.head.weight")
    theirs.load_state_dict(state)
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits)


def test_a_llama_from_the_meta_device_equals_an_ordinary_one():
    from_meta = initial_model(experiment(*LLAMA))
    ordinary = LlamaModel(Llama(layers=4, heads=4, kv_heads=2, hidden=32, ffn_hidden=48), 101, 17)
    ordinary.load_state_dict(from_meta.state_dict())
    torch.testing.assert_close(dict(from_meta.named_buffers()), dict(ordinary.named_buffers()), rtol=0, atol=0)
    assert torch.equal(from_meta(TOKENS), ordinary(TOKENS))
