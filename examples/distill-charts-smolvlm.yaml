# SmolVLM-500M into 256M, on a CPU. The rows and the prompt are those of sft-charts-smolvlm.yaml.
recipe: distill
name: distilled-charts
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data:
  train: charts/train.jsonl
  eval: charts/test.jsonl
  limit: 200
  image_root: charts/png
  prompt: "{query}\nAnswer the question using a single word or phrase."
  columns: {answer: label, image: imgname}
evaluate: {metric: "charts.py:anywhere"}
train:
  global_batch: 8
  learning_rate: 2e-4
  epochs: 2
  lora: {r: 16, alpha: 32}
distill:
  teacher: {path: HuggingFaceTB/SmolVLM-500M-Instruct, image_splitting: false}
  max_new_tokens: 16
