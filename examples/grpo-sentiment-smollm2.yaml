# Reinforcement learning with one reward for the right answer and one for its form, on a CPU.
# `python examples/pairs.py` makes the rows.
recipe: grpo
name: reinforced
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, system_prompt: Answer in one word.}
data:
  train: sentiment/pairs-train.jsonl
  eval: sentiment/pairs-test.jsonl
  limit: 400
train:
  global_batch: 8
  learning_rate: 2e-4
  lora: {r: 16, alpha: 32}
grpo:
  reward:
    - {metric: "pairs.py:is_right", weight: 0.9}
    - {metric: "pairs.py:is_one_word", weight: 0.1}
  prompts: 16
  temperature: 1.0
  max_new_tokens: 10
