# Teaches SmolVLM to answer in a fixed form, "shape: colour". The pictures were drawn by a program,
# and no held-out pair of shape and colour occurs in training.
recipe: sft
name: demo-sft
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: train.csv, eval: eval.csv}
train:
  global_batch: 3
  learning_rate: 1e-3
  epochs: 3
  lora: {r: 16, alpha: 32}
sft: {max_new_tokens: 12}
