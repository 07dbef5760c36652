# Eight short trials. The rates are far apart, so that ASHA judges them alike whoever trains them.
model: {type: gpt, layers: 2, heads: 4, hidden: 64}
data: {type: text, path: "${python:stdlib}/json/*.py", tokenizer: byte, seq_len: 64}
optimizer: {type: adamw}
train: {max_steps: 200, global_batch_size: 16, max_grad_norm: 1.0}
performance: {precision: fp32, compile: false}
scaling: {num_workers: 2, use_gpu: false}
eval: {every: 50}
sweep:
  scheduler: {type: asha, grace_period: 50, reduction_factor: 2}
  parameters:
    optimizer.lr: {grid: [3e-4, 1e-5, 3e-3, 1e-4, 3e-5, 6e-3, 3e-6, 1e-6]}
