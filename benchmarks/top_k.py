"""What keeping only a teacher's likeliest tokens does to the student's gradient, on real weights.

SmolVLM-500M answers eight questions, and SmolVLM-256M's language model takes one step on those.
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.against_peers import TEACHER
from benchmarks.runs import SMOLVLM, trained, write_rows

_QUESTIONS = (
    *("Why is the sky blue?", "Write a story about a fox.", "How do I boil an egg?"),
    *("What is a prime number?", "Describe a city at night.", "Write a loop in Python."),
    *("Who was Marie Curie?", "Suggest a name for a bakery, and say why."),
)


def top_k(folder: Path) -> dict[str, Any]:
    rows = write_rows(folder / "rows.jsonl", ({"question": text} for text in _QUESTIONS))

    def gradient(k: int) -> tuple[torch.Tensor, dict[str, float]]:
        settings = {
            "recipe": "distill",
            "model": {"path": SMOLVLM, "dtype": "float32"},
            "data": {"train": str(rows)},
            "store": {"path": str(folder / "store")},
            "train": {"global_batch": len(_QUESTIONS), "max_steps": 1, "max_grad_norm": 0},
            "distill": {"teacher": TEACHER, "answers": "teacher", "max_new_tokens": 48, "top_k": k},
        }
        with patch("vlmflow.tasks.runs.run.drop_optimizer_state"):
            job = trained(settings).step("train").job()
        moments = dict(job.checkpoints.at(1).tensors("exp_avg"))  # a tenth of the gradient
        joined = torch.cat([moments[name].flatten() for name in sorted(moments)])
        return joined.double(), job.curves.read()[0]["train"]

    whole, figures = gradient(10**6)
    result: dict[str, Any] = {"targets": figures["target_tokens"], "kl": figures["kl"]}
    for k in (8, 32, 128):
        found, figures = gradient(k)
        error = float((found - whole).norm() / whole.norm())
        result[f"top {k}"] = {"gradient_error": error} | {
            x: figures[x] for x in ("kl", "top_k_mass")
        }
    return result
