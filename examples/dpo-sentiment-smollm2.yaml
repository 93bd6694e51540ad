# Given pairs, on a CPU. `python examples/pairs.py` makes the rows.
recipe: dpo
name: pairs
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
data: {train: sentiment/pairs-train.jsonl, eval: sentiment/pairs-test.jsonl, limit: 400}
train: {lora: {r: 16}}
