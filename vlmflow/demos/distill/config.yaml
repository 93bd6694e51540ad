# SmolVLM-500M describes the `sft` demo's pictures, and SmolVLM-256M learns its distributions.
recipe: distill
name: demo-distill
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: ../sft/train.csv, eval: ../sft/eval.csv}
train:
  global_batch: 3
  learning_rate: 5e-4
  epochs: 3
  lora: {r: 16, alpha: 32}
distill:
  teacher: {path: HuggingFaceTB/SmolVLM-500M-Instruct, image_splitting: false}
  answers: teacher
  max_new_tokens: 16
  generate: false  # the rows' own answers are in a form that neither model is taught here
