# A published set-up: Qwen2.5-VL-3B with everything trained, under ZeRO-2.
recipe: sft
name: qwen-3b-sft
model: {path: Qwen/Qwen2.5-VL-3B-Instruct, min_pixels: 3136, max_pixels: 1204224}
data: {train: train.jsonl, eval: test.jsonl}
train:
  parts: [vision_tower, projector, language_model]
compute: {strategy: zero2}
