# Takes SmolVLM through Monet's seven steps, until it thinks in latents where the rows show a crop.
# The rows are model-written, a program drew the pictures, and the held-out picture is a new one.
# Six rows teach the form of an answer. They are too few to make the latents useful.
recipe: monet
name: demo-monet
model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, image_splitting: false}
data: {train: train.jsonl, eval: eval.jsonl}
train:
  global_batch: 1
  learning_rate: 1e-3
  epochs: 1
  lora: {r: 16, alpha: 32}
monet:
  latent_size: 4
  max_new_tokens: 32
  stage2: {learning_rate: 1e-4}
  stage3: {learning_rate: 2e-3, epochs: 3}
