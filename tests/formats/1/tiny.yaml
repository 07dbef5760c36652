# The experiment of runs/tiny/1, which is kept exactly as format 1 wrote it.
model: {type: gpt, layers: 2, heads: 1, hidden: 4, bias: false}
data: {type: synthetic, vocab_size: 11, seq_len: 5, shuffle: false}
optimizer: {type: sgd, lr: 0.01, momentum: 0.5}
train: {max_steps: 5, global_batch_size: 4}
performance: {precision: fp32, compile: false}
scaling: {use_gpu: false}
logging: {every: 1}
tracking: {mlflow: false}
