# Most of the time goes to the blocks. The benchmarks set the number of steps to suit the machine.
model: {type: gpt, layers: 4, heads: 4, hidden: 256}
data: {type: synthetic, vocab_size: 65, seq_len: 128}
optimizer: {type: adamw, lr: 1e-3}
train: {max_steps: 110, global_batch_size: 16, max_grad_norm: 1.0}
performance: {compile: true}  # as `auto` has it for all but short runs
scaling: {num_workers: 2}
