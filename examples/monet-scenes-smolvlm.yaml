# Teaches SmolVLM to open a latent block, and then to name a shade. It runs on a CPU.
# `python examples/scenes.py examples/scenes` draws the scenes and writes the rows.
recipe: monet
name: scenes
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data: {train: scenes/train.jsonl, eval: scenes/test.jsonl}
evaluate: {metric: "scenes.py:names_the_shade"}
train:
  global_batch: 4
  learning_rate: 5e-4
  lora: {r: 16, alpha: 32}
monet:
  latent_size: 2
  max_new_tokens: 16
  predict_observation_tags: true
  stage1: {max_steps: 16}
  stage2: {max_steps: 32}
  stage3: {epochs: 2, learning_rate: 7e-4}
