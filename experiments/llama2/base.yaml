# The recipe of Touvron et al. (2023): 2T tokens, 4M in a step. The tokenizer is trained on your corpus.

model: {type: llama, norm_eps: 1e-5}
data: {type: text, path: "${python:stdlib}/*.py", tokenizer: bpe, vocab_size: 32000, seq_len: 4096, val_fraction: 0.001}
optimizer: {type: adamw, betas: [0.9, 0.95], eps: 1e-5, weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup: 2000}
train: {max_tokens: 2e12, global_batch_size: 1024, max_grad_norm: 1.0}

parallel: {shard: true}
performance: {activation_checkpointing: selective}
eval: {every: 1000, max_samples: 2048}
checkpoint: {every: 30m}
