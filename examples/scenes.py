"""Rows for `monet-latents-smolvlm.yaml` and the other configs of scenes, and their metric.

    python examples/scenes.py FOLDER

A scene has three grey shapes and a coloured one, whose shade is asked for. The answer's helper
image is the crop of that shape. No scene is in both train.jsonl and test.jsonl.
"""

import json
import random
import re
import sys
from itertools import product
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

SHADES = ("red", "maroon", "blue", "navy", "green", "olive", "teal", "purple")
CORNERS = {"triangle": 3, "square": 4, "circle": 64}
QUESTION = "What color is the shape that is not gray?"  # of three, the best for SmolVLM-256M
SCENES = {"train": 150, "test": 72}
SIDE = 256  # of a quarter


def names_the_shade(answer: str, row: dict[str, Any]) -> float:
    """Right if it names that shade and no other, in any form. So the base model can score."""
    return float(set(re.findall(r"[a-z]+", answer.lower())) & set(SHADES) == {row["shade"]})


def quarter(shade: str, shape: str) -> PIL.Image.Image:
    picture = PIL.Image.new("RGB", (SIDE, SIDE), "white")
    circle = (SIDE // 2, SIDE // 2, SIDE // 3)
    PIL.ImageDraw.Draw(picture).regular_polygon(circle, CORNERS[shape], fill=shade)
    return picture


def row(scene: str, shade: str, crop: str) -> dict[str, Any]:
    asked = [{"type": "image", "image": scene}, {"type": "text", "text": QUESTION}]
    answer = [
        {"type": "text", "text": "<abs_vis_token></abs_vis_token>"},
        {"type": "image", "image": crop},
        {"type": "text", "text": f"It is<observation> {shade}</observation>."},
    ]
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "shade": shade}


def write(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for shade, shape in product(SHADES, CORNERS):
        quarter(shade, shape).save(folder / f"images/{shade}-{shape}.png")
    scenes = list(product(SHADES, range(4), product(CORNERS, repeat=4)))
    random.Random(0).shuffle(scenes)
    for split, count in SCENES.items():
        lines = []
        for number in range(count):
            (shade, place, shapes), name = scenes.pop(), f"images/{split}-{number}.png"
            scene = PIL.Image.new("RGB", (2 * SIDE, 2 * SIDE))
            for n, shape in enumerate(shapes):
                corner = (n % 2 * SIDE, n // 2 * SIDE)
                scene.paste(quarter(shade if n == place else "silver", shape), corner)
            scene.save(folder / name)
            lines.append(json.dumps(row(name, shade, f"images/{shade}-{shapes[place]}.png")))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
