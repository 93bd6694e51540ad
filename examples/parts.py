"""Draws the tutorial's images, and writes their CSVs.

    python examples/parts.py FOLDER

A picture has one part, of any colour, size and place. Its shape decides the bin that it goes in.
`inbox/monday.csv` and `test.csv` are right, and each bin in `tuesday.csv` is wrong.
"""

import csv
import random
import sys
from itertools import count, islice
from pathlib import Path

import PIL.Image
import PIL.ImageDraw

BINS = {3: "north", 4: "south", 64: "west"}  # by a shape's corners
COLOURS = ("red", "blue", "green", "orange", "purple", "black")
QUESTION = "Which bin does this part go in: north, south or west? Answer in one word."
PARTS = {"inbox/monday.csv": 46, "test.csv": 32, "tuesday.csv": 60}
SIDE = 256


def picture(corners: int, generator: random.Random) -> PIL.Image.Image:
    radius = generator.randint(60, 100)
    x, y = (generator.randint(radius, SIDE - radius) for _ in range(2))
    drawn, colour = PIL.Image.new("RGB", (SIDE, SIDE), "white"), generator.choice(COLOURS)
    PIL.ImageDraw.Draw(drawn).regular_polygon((x, y, radius), corners, fill=colour)
    return drawn


def write(folder: Path) -> None:
    for name in ("images", "inbox"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    generator, numbers, shapes = random.Random(0), count(), list(BINS)
    for name, rows in PARTS.items():
        with (folder / name).open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", "question", "answer"])
            for number in islice(numbers, rows):
                picture(shapes[number % 3], generator).save(
                    folder / (image := f"images/{number}.png")
                )
                labelled = shapes[(number + (name == "tuesday.csv")) % 3]
                table.writerow(
                    [image if name == "test.csv" else f"../{image}", QUESTION, BINS[labelled]]
                )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
