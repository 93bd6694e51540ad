# SmolVLM answers from a latent vector alone, and never sees the picture. It runs on a CPU.
# `python examples/scenes.py examples/scenes` draws the scenes and writes the rows.
recipe: monet
name: latents
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data: {train: scenes/train.jsonl, eval: scenes/test.jsonl}
evaluate: {metric: "scenes.py:names_the_shade"}
train: {global_batch: 4, learning_rate: 7e-4, lora: {r: 16, alpha: 32}}
monet:
  latent_size: 2
  max_new_tokens: 16
  predict_observation_tags: true
  hide_question_images: true
  align_at: latents
  latent_weight: 0
  alignment_weight: 4
  stage1: {max_steps: 16}
  stage2: {max_steps: 80, learning_rate: 1.5e-3}
  stage3: {max_steps: 160, learning_rate: 1.5e-3, hide_question_images: strict}
