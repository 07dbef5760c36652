# The same fine-tune with low-rank adapters, which train under 2% of the weights.
#
#   raytrain export finetune-lora merged
#   raytrain export finetune-lora adapter --adapter

extends: finetune-chat.yaml

model: {lora: {rank: 8}}
optimizer: {lr: 2e-3}
