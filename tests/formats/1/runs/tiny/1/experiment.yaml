name: tiny
seed: 0
model:
  type: gpt
  layers: 2
  heads: 1
  hidden: 4
  ffn_hidden: null
  vocab_size: null
  max_seq_len: null
  dropout: 0.0
  norm_eps: 1.0e-05
  init_std: 0.02
  bias: false
  tie_embeddings: true
data:
  type: synthetic
  shuffle: false
  workers: auto
  collate: null
  vocab_size: 11
  seq_len: 5
  min_seq_len: null
  attention_mask: false
  samples: 1000000
  val_samples: 0
loss:
  type: cross_entropy
optimizer:
  type: sgd
  lr: 0.01
  weight_decay: 0.0
  momentum: 0.5
lr_scheduler:
  type: constant
  warmup: 0
  start_lr: null
train:
  max_steps: 5
  epochs: null
  max_tokens: null
  global_batch_size: 4
  max_grad_norm: null
  overfit_samples: null
  on_non_finite: stop
start_from: null
parallel:
  data: 2
  shard: true
  tensor: 1
  tensor_plan: null
  sequence: false
  sequence_dim: 1
  pipeline: 2
  schedule: 1f1b
  chunks: auto
  split: auto
  micro_batch_size: auto
  backend: auto
  timeout: 30m
performance:
  precision: fp32
  compile: false
  activation_checkpointing: none
  offload: false
  tf32: true
scaling:
  num_workers: auto
  use_gpu: false
  resources_per_worker: {}
  max_failures: 3
  wait_for_room: 10m
eval:
  every: null
  max_samples: null
checkpoint:
  every: 10m
  keep: 3
  background: true
logging:
  every: 1
sample: null
callbacks: []
tracking:
  mlflow: false
  wandb: false
  tensorboard: false
storage: ../..
working_dir: ../../..
