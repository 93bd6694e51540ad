# SmolVLM-500M into 256M, on a CPU. `python examples/pairs.py` makes the rows.
# The teacher writes the answers, so the student sees no label.
recipe: distill
name: distilled
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, dtype: bfloat16}
data:
  train: sentiment/pairs-train.jsonl
  eval: sentiment/pairs-test.jsonl
  prompt: "{prompt}\nAnswer in one word."
  limit: 400
train: {lora: {r: 16}, epochs: 1}
distill: {teacher: HuggingFaceTB/SmolVLM-500M-Instruct, answers: teacher, max_new_tokens: 10}
