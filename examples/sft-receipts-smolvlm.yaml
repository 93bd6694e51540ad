# From pictures of receipts to JSON. The answers are objects, so the verdict is by field. It runs on a CPU.
# `python examples/receipts.py examples/receipts` draws the receipts and writes the rows.
recipe: sft
name: receipts
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data: {train: receipts/train.jsonl, eval: receipts/test.jsonl}
train: {lora: {r: 16}}
