# Scores the model of sft-charts-smolvlm.yaml against its base, on all test rows and by ChartQA's rule.
recipe: evaluate
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false, dtype: bfloat16}
data:
  eval: charts/test.jsonl
  image_root: charts/png
  prompt: "{query}\nAnswer the question using a single word or phrase."
  columns: {answer: label, image: imgname}
evaluate: {models: [charts@latest], metric: relaxed}
