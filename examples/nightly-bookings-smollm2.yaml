# Retrains on a growing folder, and serves only what passes the gate. `examples/week.py` plays it.
recipe: sft
name: nightly
schedule: {cron: "0 2 * * *"}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
data: {train: inbox, eval: test.jsonl}
train: {lora: {r: 16}, epochs: 1, global_batch: 4}
sft: {max_new_tokens: 20}
evaluate: {metric: exact}
promote:
  guards: [{data: cancellations.jsonl, metric: exact, tolerance: 0.05, max_new_tokens: 8}]
  export: served
store: {keep: 3}
