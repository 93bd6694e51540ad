"""Rows, a vocabulary and a detector for `chair_dpo` on small random models."""

import json

import torch
import transformers

from tests.support.runs import write_rows
from tests.support.vision import write_pictures

# A random model writes no words, but it does write stray letters.
LETTERS = (
    "cat, a, b, c, d, e, f, g, h, i\ndog, j, k, l, m, n, o, p, q\nbird, r, s, t, u, v, w, x, y, z\n"
)
OBJECTS = [["cat"], ["dog", "bird"], ["cat", "dog"]]
ANSWERS = ["the cat", "the dog sees the bird", "the bird likes the cat", "the dog"]


def question(number, **more):
    turns = [{"from": "human", "value": f"<image>\nWhat is in picture {number}?"}]
    return {"id": number, "image": f"{number % 3}.png", "conversations": turns, **more}


def preference_rows(count=7):
    """With 2, 3 and 4 answers, and no ties."""
    return [
        question(n, answers=ANSWERS[: 2 + n // 2 % 3], target=f"{n} small stones")
        for n in range(count)
    ]


def chair_settings(folder, model, rows=None, held_out=None):
    write_pictures(folder)
    (folder / "letters.txt").write_text(LETTERS)
    (folder / "objects.json").write_text(json.dumps({n: OBJECTS[n % 3] for n in range(100)}))
    splits = {"train": preference_rows() if rows is None else rows, "eval": held_out}
    return {
        "recipe": "chair_dpo",
        "model": {"path": str(model), "dtype": "float32"},
        "data": {s: str(write_rows(folder / f"{s}.jsonl", r)) for s, r in splits.items() if r},
        "store": {"path": str(folder / "store")},
        "train": {
            **{"global_batch": 3, "learning_rate": 1e-3, "warmup_steps": 0},
            "lora": {"r": 4, "alpha": 8},
        },
        "chair_dpo": {
            "objects": str(folder / "objects.json"),
            "vocabulary": str(folder / "letters.txt"),
            "max_new_tokens": 16,
        },
    }


def write_detector(folder, seed=0):
    torch.manual_seed(seed)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 12}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3}
    labels = dict(enumerate(["N/A", "cat", "dog", "bird"]))
    config = transformers.DetrConfig(backbone_config=backbone, id2label=labels, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    size = {"shortest_edge": 96, "longest_edge": 160}
    transformers.DetrImageProcessor(size=size).save_pretrained(folder)
    return folder


def detecting(detector):
    """Overrides that use `detector` in place of the objects file."""
    return (
        "chair_dpo.objects=null",
        f"chair_dpo.detector={detector}",
        "chair_dpo.detector_threshold=0.1",
    )
