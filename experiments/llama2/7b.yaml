model: {layers: 32, heads: 32, hidden: 4096, ffn_hidden: 11008}
optimizer: {lr: 3e-4}
lr_scheduler: {min_lr: 3e-5}
scaling: {num_workers: 64}
