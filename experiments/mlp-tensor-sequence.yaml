# Your own model on every axis at once: data 2 x tensor 2 x pipeline 2, with sequence parallelism.
# On a laptop: raytrain submit experiments/mlp-tensor-sequence.yaml experiments/small/mlp-tensor-sequence.yaml

model: {type: mlp_stack.py:Stack, args: {layers: 16, hidden: 4096}}
data:
  type: mlp_stack.py:Sequences
  args: {length: 1024, hidden: "${model.args.hidden}"}
loss: {type: torch.nn:MSELoss, args: {reduction: none}}
optimizer: {type: adamw, lr: 1e-4}
train: {max_steps: 100, global_batch_size: 32, max_grad_norm: 1.0}

parallel:
  tensor: 2
  tensor_plan: {"blocks.*.up": column, "blocks.*.down": row}
  sequence: true
  pipeline: 2
  schedule: interleaved
  micro_batch_size: 2
scaling: {num_workers: 8}
