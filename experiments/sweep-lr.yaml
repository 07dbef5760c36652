# Optuna looks for the learning rate and the weight decay, and ASHA stops the trials that fall behind.
# It needs `pip install optuna`, and takes a few minutes on two cores.

extends: quickstart.yaml

optimizer: {lr: 1e-3}
lr_scheduler: {warmup: 20}
train: {max_steps: 200}
eval: {every: 50, max_samples: 384}
sample: null

sweep:
  metric: val/loss
  num_samples: 8
  search:
    type: optuna
    points_to_evaluate: [{optimizer.lr: 1e-3, optimizer.weight_decay: 0.1}]
  scheduler: {type: asha, grace_period: 50, reduction_factor: 2}
  parameters:
    optimizer.lr: {loguniform: [1e-4, 3e-2]}
    optimizer.weight_decay: {choice: [0, 0.1]}
