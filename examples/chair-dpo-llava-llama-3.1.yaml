# CHAIR-DPO on a LLaVA with a Llama-3.1 language model, from conversations and images alone: the
# run detects the objects and samples the answers. Set the paths to your own.
recipe: chair_dpo
name: chair-llava-llama
model:
  path: models/llava-llama-3.1-8b/hf   # in transformers' layout; LLaVA's original one is refused
data:
  train: data/conversations.json
  eval: data/held-out.json
  image_root: data/images
train: {save_every: 200, eval_every: 200}
chair_dpo:
  detector: facebook/detr-resnet-50
  vocabulary: data/synonyms.txt        # Rohrbach et al.'s; leave it out for the built-in one
