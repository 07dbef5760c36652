# A compiled model under DDP, with another length at every step. `perf/recompiles` stays at 1 or less.
# Try `performance.dynamic_shapes=sequence` or `all`, or `none` with `performance.length_buckets=64`.
# On a CPU, add small/ddp-compile-varlen.yaml.

model: {type: embed_and_head.py:EmbedAndHead, args: {vocab_size: "${data.vocab_size}", width: 2048}}
data: {type: synthetic, vocab_size: 8000, seq_len: 1024, min_seq_len: 960}
optimizer: {type: sgd, lr: 2e-4}
train: {max_steps: 100, global_batch_size: 32}

scaling: {num_workers: 2}
performance: {compile: true, compile_logs: [recompiles]}
