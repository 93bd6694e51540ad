# Reinforcement learning with one reward for the right answer and one for its form, on a CPU.
# `python examples/pairs.py` makes the rows.
recipe: grpo
name: reinforced
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: bfloat16}
data:
  train: sentiment/pairs-train.jsonl
  eval: sentiment/pairs-test.jsonl
  prompt: "{prompt}\nAnswer in one word."
  limit: 400
evaluate: {metric: correct}
train: {lora: {r: 16}}
grpo:
  reward:
    - {metric: "pairs.py:is_right", weight: 0.9}
    - {metric: "pairs.py:is_one_word", weight: 0.1}
  prompts: 16
  temperature: 1.0
  max_new_tokens: 10
