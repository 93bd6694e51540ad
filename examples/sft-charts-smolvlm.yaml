# A plain table of questions about charts, with ChartQA's column names. It runs on a CPU.
recipe: sft
name: charts
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data:
  train: train.json
  eval: test.json
  image_root: png
  columns: {question: query, answer: label, image: imgname}
train:
  global_batch: 8
  learning_rate: 2e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
sft: {match: numeric, max_new_tokens: 16}
