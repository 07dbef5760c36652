# DistilGPT2 learns to prefer the right override for a request to a wrong one.
# The requests are made up, from a few sentence patterns. It needs the `hf` extra.

model: {type: hf, pretrained: distilbert/distilgpt2}
data: {type: preference, path: data/requests.jsonl}
loss: {type: dpo}   # or ipo, simpo, orpo, kto or reward
optimizer: {type: adamw, lr: 3e-5}
train: {max_steps: 40, global_batch_size: 16, max_grad_norm: 1.0}

eval: {every: 20, max_new_tokens: 8}
