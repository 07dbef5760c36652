model: {layers: 40, heads: 40, hidden: 5120, ffn_hidden: 13824}
optimizer: {lr: 3e-4}
lr_scheduler: {min_lr: 3e-5}
scaling: {num_workers: 128}
