# Teaches SmolVLM to prefer a brief answer to a wordy one. The pictures are the `sft` demo's, and the
# pairs were written by a program.
recipe: dpo
name: demo-dpo
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: train.csv, eval: eval.csv, image_root: ../sft/pictures}
train:
  global_batch: 3
  learning_rate: 2e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
