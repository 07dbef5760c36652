"""`raytrain plan`'s memory beside that of real runs, for models of 100M parameters and more.

Each is run twice, for two steps: on forked ranks under the profiler, for the bytes of its live tensors, and through
`raytrain submit`, for the memory of the whole process. The estimate's constants were set on models of 2M parameters.
"""

import json
import os
import sys
import tempfile

import raytrain
from benchmarks.measuring import WORKLOADS, python
from raytrain.core.quiet import loopback_interface
from tests.support.live_bytes import peak_live_bytes
from tests.support.ranks import plan_of

GPT2, MEDIUM = "model={preset: gpt2}", "model={preset: gpt2-medium}"
LLAMA = "model={type: llama, layers: 12, heads: 12, kv_heads: 4, hidden: 768}"
HF_GPT2 = "model={type: hf, config: {model_type: gpt2}}"
HF_LLAMA = "model={type: hf, config: {model_type: llama, num_hidden_layers: 8, num_attention_heads: 12, "
HF_LLAMA += "num_key_value_heads: 4, hidden_size: 768, intermediate_size: 2048}}"
FULL, SELECTIVE = (f"performance.activation_checkpointing={mode}" for mode in ("full", "selective"))
CASES = {  # the model, batch x length, and the layout
    "GPT-2, one worker": (GPT2, 1, 512, "{data: 1}"),
    "GPT-2, DDP, 2 microbatches": (GPT2, 4, 128, "{data: 2, micro_batch_size: 1}"),
    "GPT-2, sharded": (GPT2, 2, 256, "{data: 2, shard: true}"),
    "GPT-2, tensor 2, unfused loss": (GPT2, 1, 1024, "{tensor: 2}", "performance.fused_loss=false"),
    "GPT-2, 1F1B": (GPT2, 4, 128, "{pipeline: 2, micro_batch_size: 1}"),
    "GPT-2, ZBV": (GPT2, 2, 256, "{pipeline: 2, schedule: zbv}"),
    "GPT-2 medium, sharded, full": (MEDIUM, 2, 64, "{data: 2, shard: true}", FULL),
    "Llama, one worker, full": (LLAMA, 1, 1024, "{data: 1}", FULL),
    "Llama, tensor 2, sequence, selective": (LLAMA, 1, 1024, "{tensor: 2, sequence: true}", SELECTIVE),
    "Llama, GPipe": (LLAMA, 4, 128, "{pipeline: 2, schedule: gpipe, micro_batch_size: 1}"),
    "Llama, sharded 2 x interleaved 2": (LLAMA, 4, 64, "{data: 2, shard: true, pipeline: 2, schedule: interleaved}"),
    "Llama, LoRA": (LLAMA, 1, 512, "{data: 1}", "model.lora={}"),
    "hf GPT-2, dropout, 1F1B": (HF_GPT2, 2, 256, "{pipeline: 2}"),
    "hf Llama, tensor 2": (HF_LLAMA, 2, 256, "{tensor: 2}"),
}


def compare(model: str, batch: int, length: int, layout: str, *more: str) -> str:
    sizes = [f"train.global_batch_size={batch}", f"data.seq_len={length}"]
    with tempfile.TemporaryDirectory() as storage:
        arguments = [
            str(WORKLOADS / "estimates.yaml"),
            model,
            *sizes,
            f"parallel={layout}",
            *more,
            f"storage={storage}",
        ]
        plan = plan_of(raytrain.load(*arguments))
        tensors = max(memory.tensors for memory in plan.estimate.memory), max(peak_live_bytes(plan))
        result = json.loads(python("-m", "raytrain", "submit", *arguments, "--json"))
    process = plan.estimate.peak_memory, result["metrics"]["perf/peak_memory_bytes"]
    cells = [f"{real / 1e6:,.0f} | {expected / real - 1:+.0%}" for expected, real in (tensors, process)]
    return f"{plan.parameters / 1e6:.0f}M | {batch} x {length:,} | {' | '.join(cells)}"


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    for name in sys.argv[1:] or CASES:
        print(f"| {name} | {compare(*CASES[name])} |", flush=True)
