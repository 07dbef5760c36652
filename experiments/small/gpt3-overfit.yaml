# Makes ../gpt3-overfit.yaml small enough for two cores: tensor 2 x data 2. A narrow model needs a higher rate.
name: gpt3-overfit-small
model: {layers: 2, heads: 4, hidden: 64}
data: {vocab_size: 1001, seq_len: 32}
optimizer: {lr: 1e-2}
train: {global_batch_size: 2}
parallel: {tensor: 2}
scaling: {num_workers: 4, use_gpu: false}
