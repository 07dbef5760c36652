# DistilGPT2 learns from rewards alone to repeat the number in a request.
# The requests are made up, from a few sentence patterns. It needs the `hf` extra.

model: {type: hf, pretrained: distilbert/distilgpt2}
data: {type: prompts, path: data/requests.jsonl}
loss: {type: grpo, rewards: [{type: "rewards.py:repeats_the_value"}], num_generations: 8, max_new_tokens: 8}
optimizer: {type: adamw, lr: 5e-5}
train: {max_steps: 30, global_batch_size: 8, max_grad_norm: 1.0}

eval: {every: 15, max_new_tokens: 8}
