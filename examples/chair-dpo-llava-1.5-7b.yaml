# CHAIR-DPO on LLaVA-1.5-7B from the authors' preference and detection files, so `detect` and
# `sample` have nothing to do. The training settings are the defaults. Set the paths to your own.
recipe: chair_dpo
name: chair-llava-7b
model: {path: llava-hf/llava-1.5-7b-hf, image_fit: pad}
data:
  train: data/preferences.json      # conversations, answer_1, answer_2, target
  eval: data/held-out.json
  image_root: data/images
chair_dpo:
  objects: data/detections.json     # {"row id": ["person", "dog"]}
  vocabulary: data/synonyms.txt     # Rohrbach et al.'s, from github.com/LisaAnne/Hallucination
  keep_ties: true                   # as the published code does
