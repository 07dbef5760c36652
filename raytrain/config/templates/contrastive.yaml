# An embedding model. A row has an `anchor`, a `positive`, and any `negative`. Larger batches give more negatives.

model: {type: hf, pretrained: sentence-transformers/all-MiniLM-L6-v2, task: embedding}
data: {type: pairs, path: examples.jsonl, seq_len: 256}
loss: {type: contrastive, temperature: 0.05}
lr_scheduler: {type: linear, warmup: 0.1}
train: {epochs: 3, global_batch_size: 16}
eval: {every: epoch, monitor: val/accuracy}
