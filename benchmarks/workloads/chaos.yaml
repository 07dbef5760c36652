# Large enough that a save takes a good part of the time between two of them.
model: {type: gpt, layers: 4, heads: 4, hidden: 128, dropout: 0.1}
data: {type: text, path: "${python:stdlib}/json/*.py", tokenizer: byte, seq_len: 32, shuffle: true}
optimizer: {type: adamw, lr: 3e-4, weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup: 20}
train: {max_steps: 600, global_batch_size: 8, max_grad_norm: 1.0}
performance: {precision: fp32, compile: false}
scaling: {num_workers: 2, max_failures: 100}
eval: {every: 100}
checkpoint: {every: 10, keep: 2}
logging: {every: 1}
