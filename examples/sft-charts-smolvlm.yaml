# A plain table of questions about charts, in ChartQA's columns. It runs on a CPU.
# Of three prompts, this one suited the base model best on training rows.
recipe: sft
name: charts
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data:
  train: charts/train.jsonl
  eval: charts/test.jsonl
  limit: 200
  image_root: charts/png
  prompt: "{query}\nAnswer the question using a single word or phrase."
  columns: {answer: label, image: imgname}
train: {lora: {r: 16}, group_by_image: false}  # as the manual's figures were measured
