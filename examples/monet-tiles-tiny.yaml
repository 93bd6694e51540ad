# Shows that latents can carry an answer: only they see the picture. It takes two minutes on a CPU.
# `python examples/tiles.py examples/tiles` draws the scenes and writes the model.
recipe: monet
model: {path: tiles/model, dtype: float32}
data: {train: tiles/train.jsonl, eval: tiles/test.jsonl}
train: {global_batch: 32, learning_rate: 2e-3}
monet:
  latent_size: 2
  max_new_tokens: 10
  predict_observation_tags: true
  hide_question_images: true
  stage1: {max_steps: 60}
  stage2: {max_steps: 80}
  stage3: {max_steps: 250, hide_question_images: strict}
