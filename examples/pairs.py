"""Makes preference pairs of the sentiment rows, and is the reward and metric of their examples.

    python examples/pairs.py    # from examples/sentiment/train.jsonl and test.jsonl

Each of those has a line of SST-2 as its `completion`, and `label: true` if that is positive.
"""

import json
import re
from pathlib import Path
from typing import Any

_ASKED = "Is this review positive or negative?\n{}"  # of four, the best for SmolLM2-135M


def is_right(answer: str, row: dict[str, Any]) -> float:
    """By its first word that says either, so an answer's form does not count."""
    found = re.search("positive|negative", answer.lower())
    return float(found is not None and found[0] == row["chosen"].lower())


def is_one_word(answer: str, row: dict[str, Any]) -> float:
    """The form that the prompt asks for, right or wrong."""
    return float(answer.lower().rstrip(".") in ("positive", "negative"))


def as_pair(row: dict[str, Any]) -> dict[str, str]:
    words = ("Positive", "Negative") if row["label"] else ("Negative", "Positive")
    return {"prompt": _ASKED.format(row["completion"]), "chosen": words[0], "rejected": words[1]}


if __name__ == "__main__":
    folder = Path(__file__).with_name("sentiment")
    for split in ("train", "test"):
        rows = map(json.loads, (folder / f"{split}.jsonl").read_text("utf-8").splitlines())
        lines = (f"{json.dumps(as_pair(row))}\n" for row in rows)
        (folder / f"pairs-{split}.jsonl").write_text("".join(lines))
