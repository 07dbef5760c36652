# The loss of shakespeare.yaml in a fraction of its time: two Llama blocks, Muon and larger steps. That file says where
# the text comes from.

model: {type: llama, layers: 2, heads: 4, hidden: 96, tie_embeddings: false}
data: {type: text, path: tinyshakespeare.txt, tokenizer: char, seq_len: 64, val_fraction: 0.1}
optimizer: {type: muon, lr: 1.5e-2, momentum: 0.9, betas: [0.9, 0.95]}
lr_scheduler: {type: wsd, warmup: 10, decay: 0.6}
train: {max_steps: 180, global_batch_size: 24, max_grad_norm: 1.0}

scaling: {num_workers: 2}
logging: {every: 20}
