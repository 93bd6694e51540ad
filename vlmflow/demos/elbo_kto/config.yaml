# Teaches ModernBERT to prefer a direct answer to a brush-off. The rows are model-written and
# model-labelled. No held-out question or brush-off occurs in training.
recipe: elbo_kto
name: demo-kto
model: {path: answerdotai/ModernBERT-base}
data: {train: train.jsonl, eval: eval.jsonl}
precompute: {shard_rows: 16}
train:
  learning_rate: 3e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
elbo_kto: {draws: 4}
