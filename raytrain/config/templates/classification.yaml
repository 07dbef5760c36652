# A text classifier. A row has a `text` and a `label`: a class, a list of them, or a number.

model: {type: hf, pretrained: distilbert/distilbert-base-uncased}
data: {type: classification, path: examples.csv, seq_len: 256}
optimizer: {type: adamw, lr: 5e-5}
lr_scheduler: {type: linear, warmup: 0.1}
train: {epochs: 3, global_batch_size: 8}
eval: {every: epoch, metrics: {f1: {type: f1}}, monitor: val/f1}
