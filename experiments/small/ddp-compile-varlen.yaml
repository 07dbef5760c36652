# raytrain submit experiments/ddp-compile-varlen.yaml experiments/small/ddp-compile-varlen.yaml

name: ddp-compile-varlen-small
model: {args: {width: 32}}
data: {vocab_size: 200, seq_len: 128, min_seq_len: 64}
train: {max_steps: 12, global_batch_size: 8}
