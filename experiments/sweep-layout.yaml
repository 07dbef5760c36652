# Which layout is fastest here? All three learn the same, so only their speed is compared. They run one at a time.

model: {type: gpt, layers: 4, heads: 4, hidden: 256}
data: {type: synthetic, vocab_size: 1024, seq_len: 128}
train: {max_steps: 30, global_batch_size: 16}

scaling: {num_workers: 2}
logging: {every: 30}   # so the last value is the mean over all steps but the first

sweep:
  metric: perf/tokens_per_s
  parameters:
    parallel: {grid: [{data: 2}, {pipeline: 2}, {tensor: 2}]}
