# Most of the time goes to the output layer and the loss.
extends: small.yaml
data: {vocab_size: 50257, seq_len: 256}
train: {global_batch_size: 8}
