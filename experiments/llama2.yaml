# Llama 2 7B, from the recipe that all sizes share and one size's file. Later files and overrides win:
#
#   raytrain submit experiments/llama2.yaml data.path=/corpus
#   raytrain submit experiments/llama2.yaml experiments/llama2/70b.yaml data.path=/corpus
#   raytrain submit experiments/llama2.yaml data.path=/corpus model.hidden=2048 model.ffn_hidden=5504

extends: [llama2/base.yaml, llama2/7b.yaml]
