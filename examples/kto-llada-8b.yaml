# The published ELBO-KTO run: LLaDA-8B, fully trained on 8 GPUs. All else is the recipe's default.
recipe: elbo_kto
name: llada-kto
model: {path: GSAI-ML/LLaDA-8B-Instruct}
data:
  train: trl-lib/kto-mix-14k:train
  eval: trl-lib/kto-mix-14k:test
compute: {strategy: fsdp}
# The published code also lets the model attend to padding. This costs about six times the tokens:
# elbo_kto: {pad_to: 4096}
