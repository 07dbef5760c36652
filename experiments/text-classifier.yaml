# MiniLM learns which key a request is about.
# The requests are made up, from a few sentence patterns. It needs the `hf` extra.
#
#   raytrain predict text-classifier --data experiments/data/requests.jsonl --output keys.csv

model: {type: hf, pretrained: sentence-transformers/all-MiniLM-L6-v2}
data: {type: classification, path: data/requests.jsonl, columns: {text: prompt, label: key}, val_fraction: 0.2}
loss: {type: cross_entropy, class_weights: balanced}
optimizer: {type: adamw, lr: 2e-4}
train: {epochs: 4, global_batch_size: 16}

eval: {every: epoch, metrics: {f1: {type: f1}, auroc: {type: auroc}}, monitor: val/f1}
