# The published run: Qwen2.5-VL-7B on Monet-SFT-125K, on 8 GPUs. Its other settings are the defaults.
recipe: monet
name: monet-7b
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data:
  train: Monet-SFT-125K/*/train.json
  image_root: Monet-SFT-125K
monet:
  cosine_axis: positions  # as the published code; the paper's formula is `hidden`, the default
  teacher: online  # stored, the teachers' states take about 200 KB a token
compute: {devices: 8, strategy: zero2}
