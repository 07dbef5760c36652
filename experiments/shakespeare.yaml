# nanoGPT's recipe for a CPU: a character-level GPT on Tiny Shakespeare.
#
# The text (1,115,394 bytes) is from Andrej Karpathy's char-rnn. Save it beside this file:
#   curl -o experiments/tinyshakespeare.txt https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
# or point to your copy with `data.path=...`. Add `parallel.pipeline=2` to split the layers instead of the batch.

model: {type: gpt, layers: 4, heads: 4, hidden: 128, dropout: 0.0, bias: false, tie_embeddings: true}
data: {type: text, path: tinyshakespeare.txt, tokenizer: char, seq_len: 64, val_fraction: 0.1}
optimizer: {type: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup: 100, min_lr: 1e-4}
train: {max_steps: 2000, global_batch_size: 12, max_grad_norm: 1.0}

scaling: {num_workers: 2}
eval: {every: 500}
checkpoint: {every: 500}
logging: {every: 20}
sample: {prompt: "ROMEO:"}
