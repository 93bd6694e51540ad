# The published Monet run on 4 nodes of 8 GPUs, submitted from a login node. Each step is a job.
recipe: monet
name: monet-7b
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data:
  train: Monet-SFT-125K/*/train.json
  image_root: Monet-SFT-125K
monet:
  cosine_axis: positions
  teacher: online
store: {path: /shared/vlmflow}
compute:
  nodes: 4
  strategy: zero2
  slurm: {partition: gpu, time: "8:00:00", gpus_per_node: 8, options: {mem: "0"}}
