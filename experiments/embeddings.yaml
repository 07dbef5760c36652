# MiniLM learns to find the override for a request among those of a whole batch.
# The requests are made up, from a few sentence patterns. It needs the `hf` extra.

model: {type: hf, pretrained: sentence-transformers/all-MiniLM-L6-v2, task: embedding}
data:
  type: pairs
  path: data/requests.jsonl
  columns: {anchor: prompt, positive: chosen, negative: rejected}
  val_fraction: 0.2
loss: {type: contrastive}
optimizer: {type: adamw, lr: 1e-4}
train: {epochs: 4, global_batch_size: 32}

eval: {every: epoch, monitor: val/accuracy}
