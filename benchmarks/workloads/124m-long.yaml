# The same with steps that are long enough to fill a GPU.
extends: 124m.yaml
data: {seq_len: 1024}
train: {global_batch_size: 16}
