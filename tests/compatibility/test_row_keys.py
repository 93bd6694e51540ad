"""A row that 0.1.0 read rightly keeps its `key` and `identity`, so what it stored is reused."""

import json

import pytest

from tests.support.runs import prepared, write_rows
from vlmcore.hashing import digest

Q, A = {"role": "user", "content": "Is it a cat?"}, {"role": "assistant", "content": "a cat"}
LLAVA = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": " a dog\n"}]
PARTS = [{"type": "image_url", "image_url": {"url": "a.ppm"}}, {"type": "text", "text": "One"}, "2"]
HELPED = [
    {"type": "text", "text": "See <abs_vis_token></abs_vis_token>"},
    {"type": "image", "image": "a.ppm"},
    {"type": "text", "text": "<observation>a cat</observation> yes"},
]
TEXT = [
    {"prompt": "[MASK] <|im_end|>", "completion": 1.5, "label": True, "source": "web"},
    {"question": "Q", "answer": ["red"], "system": "Be brief.", "label": 0},
    {"prompt": [Q], "completion": [A | {"weight": 1}], "label": "true"},
    {"messages": [A, Q, A, Q | {"name": "Al"}, A], "label": 1},
    {"question": "Q\n(A) x\n(B) y", "choices": ["x", "y"], "answer": "(B)", "label": 1},
    {"question": "Cats purr. Who?", "context": "Cats purr.", "answer": "Cats", "label": 1},
    {"messages": [Q, A], "prompt": Q["content"], "label": 1, "tools": None, "history": []},
]
SEEN = [
    {"id": 1, "image": "a.ppm", "conversations": LLAVA + [Q, A] * 2},
    {"id": 1, "messages": [Q | {"content": PARTS}, A, Q]},
    {"id": 1, "images": ["a.ppm"] * 2, "question": "Box?", "answer": '{"bbox_2d": [1, 2, 3, 4]}'},
]
PAIR = {"messages": [Q, A], "chosen": [Q, A], "rejected": [Q, A | {"content": "no"}]}
ROWS = {
    "elbo_kto": TEXT,
    "sft": [
        *TEXT,
        *SEEN,
        PAIR,
    ],
    "monet": [{"metadata": {"id": 1}, "data": [Q | {"content": PARTS}, A | {"content": HELPED}]}],
    "chair_dpo": [
        *SEEN,
        {"id": 1, "image": "a.ppm", "question": "Q", "answers": ["x", "y"], "target": "z"},
        {"id": 1, "image": "a.ppm", "conversations": LLAVA[:1], "answer_1": "x", "answer_2": "y"},
    ],
}
RELEASED = {
    "elbo_kto": "8f2e6d62 1fb1b763 dcab9c46 ea0e63c6 abe83740 67f6d34d dcab9c46",
    "sft": "4e861b0e 09aba45f be1c8c14 a3c7e17e 1994a019 51922752 "
    "be1c8c14 fd86d583 d63fe33f 4703148f be1c8c14",
    "monet": "9249c084",
    "chair_dpo": "f057affa 541815ec 21d31d3e d789ee83 d933a0b6",
}


def hashes(recipe, folder, model):
    (folder / "a.ppm").write_bytes(b"P6 90 30 255 " + bytes(n % 251 for n in range(8100)))
    (folder / "objects.json").write_text(json.dumps({"1": ["cat"]}))
    settings = {
        "recipe": recipe,
        "model": {"path": str(model)},
        "data": {"train": str(write_rows(folder / "rows.jsonl", ROWS[recipe])), "max_rejected": 0},
        "store": {"path": str(folder / "store")},
        recipe: {"objects": str(folder / "objects.json")} if recipe == "chair_dpo" else {},
    }
    settings["data"]["boxes"] = "as_written"  # one small box does not show its units
    examples = prepared(settings).prepared["train"].examples
    return " ".join(digest([row["key"], row["identity"]])[:8] for row in examples)


@pytest.mark.parametrize("recipe", ROWS)
def test_keys_are_those_of_the_release(recipe, tmp_path, llada, vlm):
    model = llada if recipe == "elbo_kto" else vlm("own:qwen3_vl")
    assert hashes(recipe, tmp_path, model) == RELEASED[recipe]
