"""Made-up rows for real models, and running vlmflow on them."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from vlmcore.config.loading import build_config
from vlmcore.steps.opening import open_recipe
from vlmcore.steps.recipe import Recipe
from vlmcore.store.journal import Journal
from vlmcore.store.root import Store

MODERNBERT, SMOLVLM = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = ["the", "a", "small", "red", "old", "stands", "beside", "near", "and", "room", "wall"]


def sentence(generator: random.Random, words: int) -> str:
    """Of `words` words on average, each of them one token."""
    return " ".join(generator.choices(_WORDS, k=generator.randint(words // 2, words * 3 // 2)))


def write_picture(path: Path, seed: int) -> None:
    """Smooth like a photograph, and of a COCO photograph's size."""
    colours = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    PIL.Image.fromarray(colours).resize((640, 480)).save(path)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return path


def stock_prompts(processor: Any, rows: list[dict[str, str]]) -> Any:
    """Each row's `image` and `prompt`, as one batch for transformers' `generate`."""
    parts = ([{"type": "image"}, {"type": "text", "text": row["prompt"]}] for row in rows)
    turns = [[{"role": "user", "content": own}] for own in parts]
    return processor(
        text=processor.apply_chat_template(turns, add_generation_prompt=True),
        images=[[PIL.Image.open(row["image"])] for row in rows],
        **{"padding": True, "padding_side": "left", "return_tensors": "pt"},
    )


def text_settings(folder: Path, count: int, words: int) -> dict[str, Any]:
    """`elbo_kto` on ModernBERT-base, with `words` in a prompt and as many in a completion."""
    generator = random.Random(0)
    rows = (
        {"prompt": f"{number} {sentence(generator, words)}", "label": number % 2 == 0}
        | {"completion": sentence(generator, words)}
        for number in range(count)
    )
    return {
        "recipe": "elbo_kto",
        "model": {"path": MODERNBERT},
        "data": {"train": str(write_rows(folder / "text.jsonl", rows))},
        "store": {"path": str(folder / "store")},
    }


def opened(settings: dict[str, Any]) -> Recipe[Any]:
    config = build_config(settings)
    return open_recipe(config, Store(config.store.folder))


def trained(settings: dict[str, Any]) -> Any:
    """The recipe, after a whole run in this process and with no server."""
    from vlmflow.tasks.executor import carry_out
    from vlmflow.tasks.runs.inputs import RunInputs
    from vlmflow.tasks.runs.run import Run

    run = Run.start(RunInputs.of(build_config(settings)))
    run.in_process = True
    carry_out(run)
    return run.recipe


def environment(folder: Path) -> dict[str, str]:
    """With the store and the servers under `folder`."""
    foreign = ("PREFECT_API_URL", "PREFECT_HOME", "MLFLOW_TRACKING_URI")
    own = {name: value for name, value in os.environ.items() if name not in foreign}
    return own | {"VLMFLOW_HOME": str(folder / "home")}


def command(folder: Path, *arguments: object) -> dict[str, Any]:
    """The report of the real command."""
    line = [sys.executable, "-m", "vlmflow", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(line, env=environment(folder)))


def step_named(report: dict[str, Any], name: str) -> dict[str, Any]:
    return next(step for step in report["steps"] if step["name"] == name)


def training_seconds(step: dict[str, Any]) -> dict[str, float]:
    """`all` from the first optimizer step's start to the last one's end, and `busy` within them."""
    points = Journal(Path(step["output"]).with_name("metrics.jsonl")).read()
    return {
        "all": points[-1]["time"] - points[0]["time"] + points[0]["busy_seconds"],
        "busy": sum(point["busy_seconds"] for point in points),
    }
