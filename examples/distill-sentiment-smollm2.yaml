# SmolLM2-360M into 135M, on a CPU. `python examples/pairs.py` makes the rows.
recipe: distill
name: distilled
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, system_prompt: Answer in one word.}
data:
  train: sentiment/pairs-train.jsonl
  eval: sentiment/pairs-test.jsonl
  limit: 320
evaluate: {metric: "pairs.py:is_right"}
train:
  global_batch: 8
  learning_rate: 4e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, max_new_tokens: 10}
