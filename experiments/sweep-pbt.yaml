# Population-based training of the quickstart's learning rate and weight decay. Afterwards, this replays the winner:
#
#   raytrain submit runs/sweep-pbt/1/best.yaml

extends: [quickstart.yaml]
name: sweep-pbt
train: {max_steps: 150}
scaling: {num_workers: 1}
eval: {every: 50}
sample: null
sweep:
  num_samples: 4
  scheduler: {type: pbt, perturbation_interval: 50}
  parameters:
    optimizer.lr: {loguniform: [1e-4, 1e-2]}
    optimizer.weight_decay: {uniform: [0.0, 0.3]}
