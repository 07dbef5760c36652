# The smallest GPT-2.
extends: wide.yaml
model: {layers: 12, heads: 12, hidden: 768}
optimizer: {lr: 1e-4}
