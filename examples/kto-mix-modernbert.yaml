# ELBO-KTO on real preference rows, sized for two CPU cores. Rows whose prompt alone passes 128
# tokens are set aside, which is about half of them. For local files, override data.train and
# data.eval.
recipe: elbo_kto
name: kto-mix
model: {path: answerdotai/ModernBERT-base}
data:
  train: trl-lib/kto-mix-14k:train
  eval: trl-lib/kto-mix-14k:test
  limit: 480
  max_length: 128
  max_rejected: 0.7
precompute: {shard_rows: 64}
train:
  learning_rate: 1e-4
  lora: {r: 16, alpha: 32}
elbo_kto: {draws: 2}
