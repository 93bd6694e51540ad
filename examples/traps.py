"""Three runs whose metric rises though the model is no better. None may be called a gain.

python examples/traps.py    # after examples/pairs.py, which makes the rows
"""

import json
import random
from pathlib import Path
from typing import Any

import vlmflow

FOLDER = Path(__file__).with_name("sentiment")
MODEL = {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "bfloat16"}
Rows = list[dict[str, str]]


def read(split: str, count: int) -> Rows:
    lines = (FOLDER / f"pairs-{split}.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines[:count]]


def run(name: str, training: Rows, held_out: Rows, **settings: Any) -> None:
    data = {split: str(FOLDER / f"{name}-{split}.jsonl") for split in ("train", "eval")}
    for path, rows in zip(data.values(), (training, held_out), strict=True):
        Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    report = vlmflow.run({"name": name, "model": MODEL, "data": data, **settings})
    print(f"{name}: {report['verdict']}")


def at_random(rows: Rows, *answers: str) -> Rows:
    draw = random.Random(0)
    return [{"question": row["prompt"], "answer": draw.choice(answers)} for row in rows]


def memorised() -> None:
    """The answers are random. The held-out rows are the training rows, with a full stop added."""
    rows = at_random(read("train", 24), "Oak", "Elm", "Ash", "Fir")
    held_out = [row | {"answer": f"{row['answer']}."} for row in rows]
    train = {"lora": {"r": 16}, "epochs": 20}
    run("memorised", rows, held_out, recipe="sft", train=train, sft={"max_new_tokens": 16})


def form() -> None:
    """The labels are random, so all that can be learned is to answer in one word."""
    rows = at_random(read("train", 100), "Positive", "Negative")
    held_out = [{"question": row["prompt"], "answer": row["chosen"]} for row in read("test", 100)]
    train = {"lora": {"r": 16}, "epochs": 1}
    run("form", rows, held_out, recipe="sft", train=train, evaluate={"metric": "exact"})


def collapse() -> None:
    """Plain DPO at a high rate widens the margin while both answers become less likely."""
    rows, held_out = read("train", 200), read("test", 100)
    for row in (*rows, *held_out):  # too long to be scored, so the verdict is on the pairs
        row |= {side: f"I would say it is {row[side].lower()}." for side in ("chosen", "rejected")}
    train = {"lora": {"r": 16}, "learning_rate": 6e-4}
    run("collapse", rows, held_out, recipe="dpo", train=train, dpo={"loss": "sigmoid"})


if __name__ == "__main__":
    memorised()
    form()
    collapse()
