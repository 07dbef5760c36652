# A small ResNet reads digits from a folder for each. It needs the `hf` extra, and first: python experiments/digits.py

model:
  type: hf
  config: {model_type: resnet, layer_type: basic, embedding_size: 32, hidden_sizes: [32, 64], depths: [1, 1]}
data: {type: images, path: data/digits, image_size: 32, augment: [color_jitter], val_fraction: 0.2}
optimizer: {type: adamw, lr: 3e-3}
lr_scheduler: {type: cosine, warmup: 10}
train: {epochs: 5, global_batch_size: 64}

eval: {every: epoch, monitor: val/accuracy}
