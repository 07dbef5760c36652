# GPT-2's 124M parameters, on a batch so short that a step takes about a second on a CPU.
model: {type: gpt, layers: 12, heads: 12, hidden: 768, max_seq_len: 1024}
data: {type: synthetic, vocab_size: 50257, seq_len: 64}
optimizer: {type: adamw, lr: 1e-4}
train: {max_steps: 46, global_batch_size: 2}
performance: {compile: false}
scaling: {num_workers: 2}
checkpoint: {every: 15, keep: 1}
tracking: {mlflow: false}
