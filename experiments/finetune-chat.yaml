# SmolLM2 learns to answer a request with the override that raytrain takes for it. It needs the `hf` extra, and
# downloads 270 MB. The 160 conversations are made up, from a few sentence patterns.
#
#   raytrain preview experiments/finetune-chat.yaml
#   raytrain submit experiments/finetune-chat.yaml
#   raytrain generate finetune-chat --prompt "Please train for 700 steps."
#   raytrain export finetune-chat my-model

model: {type: llama, pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {type: chat, path: data/overrides.jsonl, seq_len: 128}
optimizer: {type: adamw, lr: 1e-4}
lr_scheduler: {type: linear, warmup: 3}
train: {max_steps: 18, global_batch_size: 8, max_grad_norm: 1.0}

scaling: {num_workers: 2}
eval: {every: 9}
logging: {every: 3}
sample: {prompt: "Please train for 700 steps.", temperature: 0, tokens: 30}
