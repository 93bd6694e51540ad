"""Draws the tutorial's folder of images, and its CSV.

    python examples/parts.py FOLDER

A picture has one part, of any colour, size and place. Its shape decides the bin that it goes in.
"""

import csv
import random
import sys
from pathlib import Path

import PIL.Image
import PIL.ImageDraw

BINS = {3: "north", 4: "south", 64: "west"}  # by a shape's corners
COLOURS = ("red", "blue", "green", "orange", "purple", "black")
QUESTION = "Which bin does this part go in: north, south or west? Answer in one word."
PARTS, SIDE = 78, 256


def write(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    generator = random.Random(0)
    with (folder / "parts.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "question", "answer"])
        for number in range(PARTS):
            corners, radius = list(BINS)[number % len(BINS)], generator.randint(60, 100)
            x, y = (generator.randint(radius, SIDE - radius) for _ in range(2))
            picture = PIL.Image.new("RGB", (SIDE, SIDE), "white")
            colour = generator.choice(COLOURS)
            PIL.ImageDraw.Draw(picture).regular_polygon((x, y, radius), corners, fill=colour)
            picture.save(folder / (name := f"images/{number}.png"))
            table.writerow([name, QUESTION, BINS[corners]])


if __name__ == "__main__":
    write(Path(sys.argv[1]))
