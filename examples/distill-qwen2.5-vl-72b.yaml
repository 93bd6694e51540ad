# Qwen2.5-VL-72B into 3B, on a node of 8 GPUs. The teacher is spread over the cards that it needs,
# and runs once, however many students or rates are tried.
recipe: distill
name: qwen-distilled
model: {path: Qwen/Qwen2.5-VL-3B-Instruct, max_pixels: 1204224}
data: {train: train.jsonl, eval_share: 0.02}
train: {epochs: 2}
distill:
  teacher: {path: Qwen/Qwen2.5-VL-72B-Instruct, max_pixels: 1204224}
  answers: teacher
  max_new_tokens: 512
