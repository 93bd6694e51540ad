# SmolLM2-360M into 135M, on a CPU. `python examples/pairs.py` makes the rows.
# The teacher writes the answers, so the student sees no label.
recipe: distill
name: distilled
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
data: {train: sentiment/pairs-train.jsonl, eval: sentiment/pairs-test.jsonl, limit: 400}
train: {lora: {r: 16}, epochs: 1}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, answers: teacher, max_new_tokens: 16}
