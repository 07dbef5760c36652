# A Llama that is pretrained on a corpus of any size, which is tokenized as training goes.

model: {type: llama, layers: 2, heads: 4, hidden: 128}
data:
  type: text
  path: ${python:stdlib}/*.py   # put your own files or URIs here, or name a `dataset`
  stream: true
  tokenizer: byte               # or a Hugging Face id
  seq_len: 128
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup: 0.1}
train: {max_steps: 200, global_batch_size: 16, max_grad_norm: 1.0, on_spike: rollback}
eval: {every: 100, max_samples: 256}
