# Fine-tunes SmolLM2-360M on 32 labelled rows, and distils it into 135M on prompts alone, on a CPU.
# `python examples/bookings.py examples/bookings` draws the rows.
name: bookings
model: {dtype: bfloat16}
data: {eval: bookings/validation.jsonl}
train: {lora: {r: 16}, global_batch: 4}
evaluate: {metric: exact}
stages:
  - name: teacher
    recipe: sft
    model: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
    data: {train: bookings/labelled.jsonl}
    train: {epochs: 8}
    sft: {max_new_tokens: 20}
  - name: student
    recipe: distill
    model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
    data: {train: bookings/prompts.jsonl}
    train: {epochs: 1}
    distill: {teacher: "@teacher", answers: teacher, max_new_tokens: 20}
