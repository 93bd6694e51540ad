"""`predict` against batched `generate`, on SmolVLM-256M with several questions an image.

Each side starts with its imports done, and loads the model and reads the files itself. No answer
may stop before its length, so both write the same number of tokens.
"""

import random
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmarks.runs import SMOLVLM, sentence, stock_prompts, trained, write_picture, write_rows
from benchmarks.timing import Stopwatch
from vlmcore.hardware import local_device
from vlmcore.models.processing.text import TextProcessing

IMAGES, QUESTIONS, WORDS, NEW_TOKENS = 4, 4, 12, 16


def predict(folder: Path) -> dict[str, Any]:
    generator, rows = random.Random(0), []
    for number in range(IMAGES):
        write_picture(image := folder / f"{number}.jpg", seed=number)
        rows += [
            {"prompt": sentence(generator, WORDS), "image": str(image)} for _ in range(QUESTIONS)
        ]
    settings = {
        "recipe": "predict",
        "model": {"path": SMOLVLM, "image_splitting": False},
        "data": {"eval": str(write_rows(folder / "rows.jsonl", rows))},
        "store": {"path": str(folder / "store")},
        "compute": {"devices": 1},
        "predict": {"out": str(folder / "answers.jsonl"), "max_new_tokens": NEW_TOKENS},
    }
    _generate(rows[:1])  # for the download, and the imports that wait for a first use
    with Stopwatch() as theirs:
        _generate(rows)
    with Stopwatch() as ours, patch.object(TextProcessing, "stop_ids", [-1]):
        recipe = trained(settings)
    assert recipe.step("predict").results().metrics["cut_share"] == 1
    ratio = theirs.seconds["wall"] / ours.seconds["wall"]
    return {"generate": theirs.seconds, "vlmflow": ours.seconds, "ratio": ratio}


def _generate(rows: list[dict[str, str]]) -> None:
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype)
    inputs = stock_prompts(processor, rows).to(device := local_device(), dtype)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    processor.batch_decode(model.to(device).generate(**inputs, **lengths, do_sample=False))
