# Your own model, dataset, loss and callback, from spirals.py, with an optimizer and a schedule straight from torch.

model: {type: spirals.py:classifier, args: {width: 64}}
data: {type: spirals.py:load, args: {size: 4000, noise: 0.02}, workers: 1}
loss: {type: spirals.py:focal_loss, args: {gamma: 2}}
optimizer: {type: torch.optim:RMSprop, args: {lr: 1e-2}}
lr_scheduler: {type: torch.optim.lr_scheduler:StepLR, args: {step_size: 100, gamma: 0.3}}
train: {epochs: 5, global_batch_size: 64}
callbacks: [{type: spirals.py:LogWeights}]

scaling: {num_workers: 2}
eval: {every: 100}
logging: {every: 50}
