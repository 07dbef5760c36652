# An image classifier. The folder has one of its own for each class.

model: {type: hf, pretrained: microsoft/resnet-50}
data: {type: images, path: examples, augment: [random_resized_crop, horizontal_flip]}
optimizer: {type: adamw, lr: 3e-4}
lr_scheduler: {type: cosine, warmup: 0.1}
train: {epochs: 3, global_batch_size: 8}
eval: {every: epoch, monitor: val/accuracy}
