model: {layers: 80, heads: 64, kv_heads: 8, hidden: 8192, ffn_hidden: 28672}
optimizer: {lr: 1.5e-4}
lr_scheduler: {min_lr: 1.5e-5}
parallel: {tensor: 8, sequence: true}
scaling: {num_workers: 512}
