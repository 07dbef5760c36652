# Two workers teach a small GPT to write Python, from the standard library's own source. Nothing is downloaded.

model: {type: gpt, layers: 2, heads: 4, hidden: 128, bias: false}
data:
  type: text
  path: ${python:stdlib}/*.py
  tokenizer: byte
  seq_len: 64
  val_fraction: 0.02
optimizer: {type: adamw, lr: 4e-3, betas: [0.9, 0.99], weight_decay: 0.1}
lr_scheduler: {type: wsd, warmup: 50, decay: 0.4}
train: {max_steps: 600, global_batch_size: 24, max_grad_norm: 1.0}

scaling: {num_workers: 2, use_gpu: false}
eval: {every: 200}
checkpoint: {every: 200}
logging: {every: 25}
sample: {prompt: "    def __init__(self", temperature: 0.6}
