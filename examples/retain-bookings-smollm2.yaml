# A narrow fine-tune that still answers questions on reviews, on a CPU. Without `retain` it does not.
# `python examples/bookings.py examples/bookings` and `python examples/pairs.py` make the rows.
recipe: sft
name: retained
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
data: {train: bookings/labelled.jsonl, eval: bookings/validation.jsonl}
train: {lora: {r: 16}, epochs: 8, global_batch: 4}
sft: {max_new_tokens: 20}
evaluate: {metric: exact}
retain: {data: sentiment/pairs-train.jsonl, limit: 64, max_new_tokens: 32}
