# GPT-3 2.7B on 64 GPUs learns one sample by heart: a quick proof that a large layout trains at all.
# On a laptop: raytrain submit experiments/gpt3-overfit.yaml experiments/small/gpt3-overfit.yaml

model: {type: gpt, layers: 32, heads: 32, hidden: 2560}
data: {type: synthetic, vocab_size: 50257, seq_len: 2048}
optimizer: {type: adamw, lr: 1e-4, betas: [0.9, 0.95]}
lr_scheduler: {type: linear, warmup: 0.2, start_lr: 1e-7}
train: {max_steps: 100, global_batch_size: 16, overfit_samples: 1, max_grad_norm: 1.0}

parallel: {tensor: 4}   # and so 16 data-parallel copies
scaling: {num_workers: 64}
logging: {every: 5}
