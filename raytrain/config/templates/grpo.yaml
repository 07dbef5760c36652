# Reinforcement learning from rewards. A row has a `prompt`, and any columns that the rewards need.

model: {type: hf, pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}   # add `lora: {}` for a large model
data: {type: prompts, path: examples.jsonl, seq_len: 1024}
loss:
  type: grpo
  rewards:
    - {type: rewards.py:has_answer}
    - {type: exact_match, column: answer, weight: 0.5}
  num_generations: 8
  max_new_tokens: 24
train: {epochs: 1, global_batch_size: 8, max_grad_norm: 1.0}   # prompts in a step
eval: {max_samples: 64}
