# Teaches ModernBERT to prefer positive lines of film reviews. It runs on a CPU.
# A row has one fixed `prompt`, a line of SST-2 as its `completion`, and `label: true` if positive.
recipe: elbo_kto
name: sentiment
model: {path: answerdotai/ModernBERT-base, dtype: bfloat16}
data:
  train: sentiment/train.jsonl
  eval: sentiment/test.jsonl
  limit: 1150  # the settings were tried on the other 271 training rows
train:
  global_batch: 32
  learning_rate: 5e-5
  epochs: 1
elbo_kto: {draws: 2}
