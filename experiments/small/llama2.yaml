# raytrain submit experiments/llama2.yaml experiments/small/llama2.yaml

name: llama2-small
model: {layers: 2, heads: 4, hidden: 64, ffn_hidden: 128}
data: {path: "${python:stdlib}/json/*.py", vocab_size: 512, seq_len: 64, val_fraction: 0.1}
optimizer: {lr: 3e-3}
lr_scheduler: {warmup: 5}
train: {max_tokens: 20480, global_batch_size: 8}
scaling: {num_workers: 2}
