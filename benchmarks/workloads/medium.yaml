# GPT-2 medium's 354M parameters on a short batch, so that weights, gradients and optimizer state fill the memory.
model: {type: gpt, layers: 24, heads: 16, hidden: 1024}
data: {type: synthetic, vocab_size: 50257, seq_len: 64}
optimizer: {type: adamw, lr: 1e-4}
train: {max_steps: 3, global_batch_size: 4, max_grad_norm: 1.0}
parallel: {micro_batch_size: 1}
performance: {precision: bf16, compile: false}
tracking: {mlflow: false}
