# A convolutional network of your own reads scikit-learn's 8 x 8 digits. For a pipeline, add parallel.pipeline=2.

model: {type: "digits.py:network"}
data: {type: "digits.py:digits"}
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.05}
lr_scheduler: {type: cosine, warmup: 20}
train: {epochs: 12, global_batch_size: 64}

scaling: {num_workers: 2}
eval: {every: 90}
logging: {every: 30}
