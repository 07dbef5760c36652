# GRPO of all weights, with the defaults for all that concerns speed. The benchmark writes the data.
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {type: prompts, path: rows.jsonl, shuffle: false, val_fraction: 0}
loss: {type: grpo, rewards: [{type: "rewards.py:brevity"}], num_generations: 8, max_new_tokens: 32}
optimizer: {type: adamw, lr: 1e-6}
train: {max_steps: 3, global_batch_size: 2, max_grad_norm: 1.0}
logging: {every: 1}
