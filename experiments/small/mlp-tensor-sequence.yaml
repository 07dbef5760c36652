# Makes ../mlp-tensor-sequence.yaml small enough for two cores. It still has eight workers.
name: mlp-tensor-sequence-small
model: {args: {layers: 4, hidden: 32}}
data: {args: {length: 15}}
optimizer: {lr: 1e-2}
train: {max_steps: 20, global_batch_size: 8}
scaling: {use_gpu: false}
