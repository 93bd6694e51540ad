# Teaches SmolVLM to name what is in a picture and nothing else, from its own sampled answers.
# The pictures are model-drawn and objects.json is model-labelled. With `chair_dpo.objects=null`
# DETR finds the objects instead, though it was trained on photos.
recipe: chair_dpo
name: demo-chair
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: train.jsonl, eval: eval.jsonl}
train:
  global_batch: 4
  learning_rate: 2e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
chair_dpo:
  objects: objects.json
  answers: 3
  max_new_tokens: 32
  recall_weight: 0.5  # short answers seldom hallucinate, so without it most rows tie
