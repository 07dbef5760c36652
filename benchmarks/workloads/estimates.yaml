# What the cases of benchmarks/estimates.py share.
model: {type: gpt}
data: {type: synthetic, vocab_size: 50257}
optimizer: {type: adamw, lr: 1e-4}
train: {max_steps: 2, max_grad_norm: 1.0}
performance: {precision: fp32, compile: false}
scaling: {use_gpu: false}
tracking: {mlflow: false}
