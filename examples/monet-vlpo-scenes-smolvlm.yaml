# The run of monet-scenes-smolvlm.yaml, and then VLPO. Stages 2 and 3 are shorter here, since a
# model that gets every scene right leaves VLPO nothing to learn.
recipe: monet
name: scenes-vlpo
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: scenes/train.jsonl, eval_share: 0.15}
evaluate: {metric: "scenes.py:names_the_shade"}
train:
  global_batch: 4
  learning_rate: 5e-4
  lora: {r: 16, alpha: 32}
monet:
  latent_size: 2
  max_new_tokens: 16
  predict_observation_tags: true
  stage1: {max_steps: 16}
  stage2: {max_steps: 8}
  stage3: {max_steps: 24, learning_rate: 7e-4, schedule: constant}
  vlpo:
    reward: "scenes.py:names_the_shade"
    latent_size: 2
    max_new_tokens: 16
    temperature: 1.0
    max_accuracy: null
    prompts: 8
    global_batch: 4
    max_steps: 12
    learning_rate: 1e-4
