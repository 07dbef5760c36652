# Learning from preferences. A row has a `chosen` and a `rejected` answer, as text or as messages, and its `prompt`.
# The loss may be dpo, ipo, simpo, orpo, kto or reward.

model: {type: hf, pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}   # add `lora: {}` for a large model
data: {type: preference, path: examples.jsonl, seq_len: 1024}
loss: {type: dpo}
train: {epochs: 1, global_batch_size: 8, max_grad_norm: 1.0}
eval: {max_samples: 256}
