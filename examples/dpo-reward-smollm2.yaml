# Pairs made by sampling and a reward, on a CPU. `python examples/pairs.py` makes the rows.
recipe: dpo
name: rewarded
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: sentiment/pairs-train.jsonl
  eval: sentiment/pairs-test.jsonl
  limit: 320
train: {lora: {r: 16}}
dpo: {reward: correct, max_new_tokens: 10}
