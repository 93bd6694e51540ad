# Given pairs, on a CPU. `python examples/pairs.py` makes the rows.
# Without `evaluate`, the verdict is on the pairs' likelihoods and not on the model's own answers.
recipe: dpo
name: pairs
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
data: {train: sentiment/pairs-train.jsonl, eval: sentiment/pairs-test.jsonl}
evaluate: {metric: correct}
train: {lora: {r: 16}}
