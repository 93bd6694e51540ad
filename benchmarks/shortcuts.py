"""Whether the model is as good after a shortcut that changes its training, on real weights."""

import json
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import PIL.Image
from scipy import stats

from benchmarks.against_peers import NINE_RATES
from benchmarks.runs import SMOLLM, SMOLVLM, command, write_rows
from examples.bookings import booking
from examples.scenes import CORNERS, SHADES, SIDE, quarter
from vlmcore.config.loading import build_config
from vlmflow.tasks.executor import carry_out
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.run import Run

SEEDS = 6
_PLACES = ("top left", "top right", "bottom left", "bottom right")


def grouping(folder: Path) -> dict[str, Any]:
    """Four questions an image and 4 rows a step, so that a grouped step sees only one image."""
    generator = random.Random(0)
    data = {x: str(_scenes(folder / x, n, generator)) for x, n in (("train", 50), ("eval", 30))}
    settings = {
        "recipe": "sft",
        "model": {"path": SMOLVLM, "image_splitting": False},
        "data": data,
        "train": {"lora": {}, "epochs": 1, "global_batch": 4},
        "sft": {"max_new_tokens": 6},
        "evaluate": {"metric": "exact"},
        "precompute": {"image_features": True},
        "store": {"path": str(folder / "store")},
    }
    found: dict[bool, list[dict[str, float]]] = {True: [], False: []}
    for seed, is_grouped in ((seed, own) for seed in range(SEEDS) for own in found):
        changes = f"seed={seed}", f"train.group_by_image={is_grouped}"
        run = Run.start(RunInputs.of(build_config(settings, changes)))
        run.in_process = True
        carry_out(run)
        found[is_grouped].append(run.record.scoring.metrics or {})
    return {
        name: _over_seeds(*([own[name] for own in found[side]] for side in (True, False)))
        for name in ("exact", "loss")
    }


def halving(folder: Path) -> dict[str, Any]:
    """The plain sweep follows in the same store, so it finishes the runs that were stopped."""
    generator = random.Random(0)
    data = {
        split: str(write_rows(folder / f"{split}.jsonl", [booking(generator) for _ in range(n)]))
        for split, n in (("train", 300), ("eval", 100))
    }
    settings = {"recipe": "sft", "model": {"path": SMOLLM}, "data": data}
    settings |= {"train": {"lora": {}, "epochs": 1}, "evaluate": {"metric": "exact"}}
    (config := folder / "run.yaml").write_text(
        json.dumps(settings | {"sft": {"max_new_tokens": 20}})
    )
    rates = f"train.learning_rate={','.join(map(str, NINE_RATES))}"
    found = {}
    for name, options in (("halving", ["--halving"]), ("plain", [])):
        found[name] = {
            str(run["settings"]["train.learning_rate"]): run["left_out"]
            or {"rank": run["rank"], "exact": run["metrics"]["eval/exact"]}
            for run in command(folder, "sweep", config, rates, *options)["runs"]
        }
    return found


def _scenes(folder: Path, count: int, generator: random.Random) -> Path:
    rows = []
    folder.mkdir()
    for number in range(count):
        scene, image = PIL.Image.new("RGB", (2 * SIDE, 2 * SIDE)), folder / f"{number}.png"
        for n, place in enumerate(_PLACES):
            shade, shape = generator.choice(SHADES), generator.choice([*CORNERS])
            scene.paste(quarter(shade, shape), (n % 2 * SIDE, n // 2 * SIDE))
            asked = {"image": str(image), "question": f"What is at the {place}?"}
            rows.append(asked | {"answer": f"{shade} {shape}"})
        scene.save(image)
    return write_rows(folder / "rows.jsonl", rows)


def _over_seeds(grouped: list[float], shuffled: list[float]) -> dict[str, Any]:
    """The interval is Student's, at 95%, for the difference within a seed."""
    low, high = stats.ttest_rel(grouped, shuffled).confidence_interval()
    means = {"grouped": fmean(grouped), "shuffled": fmean(shuffled)}
    return means | {"low": low, "high": high, "by_seed": [*zip(grouped, shuffled, strict=True)]}
