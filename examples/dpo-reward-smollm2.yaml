# Pairs made by sampling and a reward, on a CPU. `python examples/pairs.py` makes the rows.
recipe: dpo
name: rewarded
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, system_prompt: Answer in one word.}
data:
  train: sentiment/pairs-train.jsonl
  eval: sentiment/pairs-test.jsonl
  limit: 320
train:
  global_batch: 8
  learning_rate: 3e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
dpo: {reward: "pairs.py:is_right", max_new_tokens: 10, sft_weight: 0.2}
