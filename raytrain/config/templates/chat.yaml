# Supervised fine-tuning. A row has `messages`, or a `prompt` and a `completion`.

model: {type: hf, pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}   # add `lora: {}` for a large model
data: {type: chat, path: examples.jsonl, seq_len: 1024}
lr_scheduler: {type: cosine, warmup: 0.1}
train: {epochs: 1, global_batch_size: 8, max_grad_norm: 1.0}
eval: {generations: 2}
