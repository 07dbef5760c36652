# The loss of shakespeare.yaml in a fraction of its time: a Llama block, Muon and larger steps. That file says where
# the text comes from.

model: {type: llama, layers: 4, heads: 4, hidden: 128, tie_embeddings: false}
data: {type: text, path: tinyshakespeare.txt, tokenizer: char, seq_len: 64, val_fraction: 0.1}
optimizer: {type: muon, lr: 8e-3, momentum: 0.9, betas: [0.9, 0.95]}
lr_scheduler: {type: wsd, warmup: 10, decay: 0.6}
train: {max_steps: 150, global_batch_size: 24, max_grad_norm: 1.0}

scaling: {num_workers: 2}
logging: {every: 20}
