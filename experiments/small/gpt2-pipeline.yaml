# Makes ../gpt2-pipeline.yaml small enough for two cores.
name: gpt2-pipeline-small
model: {config: {n_layer: 4, n_head: 4, n_embd: 64}}
data: {vocab_size: 500, seq_len: 32}
scaling: {use_gpu: false}
