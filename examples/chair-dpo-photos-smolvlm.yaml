# Teaches SmolVLM to name fewer absent objects in COCO's photos. It runs on a CPU.
# A row has an `image` and the `question` "Describe this image in detail.", and
# instances.json holds COCO's annotations of all the photos.
recipe: chair_dpo
name: photos
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data: {train: photos/train.jsonl, eval: photos/val.jsonl}
train:
  global_batch: 4
  learning_rate: 1.5e-4
  epochs: 1
  lora: {r: 16, alpha: 32}
chair_dpo:
  objects: photos/instances.json
  answers: 4
  max_new_tokens: 80
