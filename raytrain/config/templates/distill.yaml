# Knowledge distillation: a small GPT learns from a teacher with the same vocabulary.

model: {type: gpt, layers: 2, heads: 4, hidden: 128}
data:
  type: text
  path: ${python:stdlib}/a*.py   # put your own text here
  tokenizer: distilbert/distilgpt2
  seq_len: 64
loss: {type: distill, teacher: distilbert/distilgpt2, temperature: 1.0}
lr_scheduler: {type: cosine, warmup: 0.1}
train: {max_steps: 50, global_batch_size: 8, max_grad_norm: 1.0}
eval: {every: 25, max_samples: 32}
