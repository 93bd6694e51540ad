recipe: sft
model: {path: model, dtype: float32}
data: {train: train.jsonl, eval: eval.jsonl}
train: {lora: {r: 2}}
store: {path: store}
