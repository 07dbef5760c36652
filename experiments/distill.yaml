# A small GPT learns to write Python as DistilGPT2 does. It needs the `hf` extra.

model: {type: gpt, layers: 2, heads: 4, hidden: 128}
data: {type: text, path: "${python:stdlib}/a*.py", tokenizer: distilbert/distilgpt2, seq_len: 64}
loss: {type: distill, teacher: distilbert/distilgpt2}
optimizer: {type: adamw, lr: 3e-3}
train: {max_steps: 60, global_batch_size: 8, max_grad_norm: 1.0}

eval: {every: 30, at_start: true, max_samples: 32}
