"""The sizes of well-known models, as their authors published them."""

from typing import Any, Literal

GptPreset = Literal["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "gpt3-2.7b", "gpt3-175b"]
LlamaPreset = Literal["llama2-7b", "llama2-13b", "llama2-70b", "llama3.1-8b", "llama3.1-70b", "llama3.1-405b"]

_GPT2 = {"type": "gpt", "vocab_size": 50257, "max_seq_len": 1024}
_GPT3 = _GPT2 | {"max_seq_len": 2048}
_LLAMA2 = {"type": "llama", "vocab_size": 32000, "max_seq_len": 4096}
_LLAMA3 = {"type": "llama", "vocab_size": 128256, "max_seq_len": 131072, "kv_heads": 8}
_LLAMA3 |= {"rope_theta": 500000.0, "rope_scaling": {}}

PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": _GPT2 | {"layers": 12, "heads": 12, "hidden": 768},
    "gpt2-medium": _GPT2 | {"layers": 24, "heads": 16, "hidden": 1024},
    "gpt2-large": _GPT2 | {"layers": 36, "heads": 20, "hidden": 1280},
    "gpt2-xl": _GPT2 | {"layers": 48, "heads": 25, "hidden": 1600},
    "gpt3-2.7b": _GPT3 | {"layers": 32, "heads": 32, "hidden": 2560},
    "gpt3-175b": _GPT3 | {"layers": 96, "heads": 96, "hidden": 12288},
    "llama2-7b": _LLAMA2 | {"layers": 32, "heads": 32, "hidden": 4096, "ffn_hidden": 11008},
    "llama2-13b": _LLAMA2 | {"layers": 40, "heads": 40, "hidden": 5120, "ffn_hidden": 13824},
    "llama2-70b": _LLAMA2 | {"layers": 80, "heads": 64, "hidden": 8192, "ffn_hidden": 28672, "kv_heads": 8},
    "llama3.1-8b": _LLAMA3 | {"layers": 32, "heads": 32, "hidden": 4096, "ffn_hidden": 14336},
    "llama3.1-70b": _LLAMA3 | {"layers": 80, "heads": 64, "hidden": 8192, "ffn_hidden": 28672},
    "llama3.1-405b": _LLAMA3 | {"layers": 126, "heads": 128, "hidden": 16384, "ffn_hidden": 53248},
}
PRESET_KEYS = frozenset(key for sizes in PRESETS.values() for key in sizes)


def preset_in(model: Any) -> dict[str, Any]:
    """The keys that a `model` section's preset stands for."""
    name = model.get("preset") if isinstance(model, dict) else None
    return PRESETS.get(name, {}) if isinstance(name, str) else {}
