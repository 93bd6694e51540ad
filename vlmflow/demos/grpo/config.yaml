# Rewards SmolVLM for naming a shape's colour, and for doing so briefly. The pictures are the `sft`
# demo's, and the rows were written by a program.
recipe: grpo
name: demo-grpo
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: train.csv, eval: eval.csv, image_root: ../sft/pictures}
evaluate: {metric: exact}
train:
  global_batch: 4
  learning_rate: 3e-4
  epochs: 3
  lora: {r: 16, alpha: 32}
grpo: {reward: [contains, exact], prompts: 4, temperature: 1.0, max_new_tokens: 12}
