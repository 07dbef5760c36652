# A small GPT that learns to write Python. Run it with `raytrain submit` and this file's name.
# Any key can be changed on the command line too, as in `optimizer.lr=3e-4`. `raytrain schema` lists them all.

# What is learned. Changing one of these starts a new run.
model: {type: gpt, layers: 2, heads: 4, hidden: 128}
data:
  type: text
  path: ${python:stdlib}/*.py   # put your own file, folder or glob here, relative to this file
  tokenizer: byte               # or char, bpe, or a Hugging Face id
  seq_len: 64
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup: 0.1}
train: {max_steps: 300, global_batch_size: 32, max_grad_norm: 1.0}

# How it is run. These change the speed, not the result, and may differ when a run resumes.
scaling: {num_workers: 2}       # one GPU each, if there are GPUs
parallel: {pipeline: 1}         # 2 splits the layers between the workers instead of the batch
eval: {every: 100, max_samples: 512}
checkpoint: {every: 100}        # submitting the same file again goes on from the last one
