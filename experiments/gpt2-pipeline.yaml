# Hugging Face's GPT-2 medium, untouched, traced and cut into two stages. Its embedding stays tied to its output layer.
# On a laptop: raytrain submit experiments/gpt2-pipeline.yaml experiments/small/gpt2-pipeline.yaml

model:
  type: hf
  config: {model_type: gpt2, n_layer: 24, n_head: 16, n_embd: 1024}   # random weights; or `pretrained: openai-community/gpt2-medium`
data: {type: synthetic, vocab_size: 50257, seq_len: 1024, attention_mask: true}
optimizer: {type: adam, lr: 1e-3}
train: {max_steps: 10, global_batch_size: 16}

parallel: {pipeline: 2, schedule: 1f1b, micro_batch_size: 8}
performance: {offload: true}
scaling: {num_workers: 2}
logging: {every: 1}
