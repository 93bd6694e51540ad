"""Rows for `sft-receipts-smolvlm.yaml`: drawn receipts, each with its fields as JSON.

python examples/receipts.py FOLDER
"""

import json
import random
import sys
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

RECEIPTS = {"train": 32, "test": 24}
QUESTION = "Give this receipt's shop, date, total and payment as one JSON object with those keys."
SHOPS = ("Mill", "Harbour", "Corner", "Station", "Maple", "Bridge", "Garden", "Castle", "Market")
TRADES = ("Cafe", "Bakery", "Deli", "Kiosk")
GOODS = ("Tea", "Coffee", "Bun", "Soup", "Salad", "Juice", "Bread", "Cheese", "Cake", "Water")
SIDE, MARGIN, LINE = 512, 48, 52


def receipt(draw: random.Random) -> tuple[PIL.Image.Image, dict[str, Any]]:
    """The picture has the day first and capitals, so the fields are no mere copy of it."""
    shop = f"{draw.choice(SHOPS)} {draw.choice(TRADES)}"
    day = date(2024, 1, 1) + timedelta(draw.randrange(730))
    cents = {name: 5 * draw.randrange(20, 200) for name in draw.sample(GOODS, draw.randint(2, 4))}
    total, payment = sum(cents.values()) / 100, draw.choice(("cash", "card"))
    lines = [(shop.upper(), ""), (f"{day:%d %b %Y}", f"No. {draw.randrange(100, 999)}")]
    lines += [(name, f"{price / 100:.2f}") for name, price in cents.items()]
    lines += [("TOTAL", f"{total:.2f}"), (f"Paid by {payment.upper()}", "")]
    picture = PIL.Image.new("RGB", (SIDE, SIDE), "ivory")
    pen, font = PIL.ImageDraw.Draw(picture), PIL.ImageFont.load_default(34)
    for number, (left, right) in enumerate(lines):
        pen.text((MARGIN, MARGIN + number * LINE), left, "black", font)
        pen.text((SIDE - MARGIN, MARGIN + number * LINE), right, "black", font, anchor="ra")
    return picture, {"shop": shop, "date": day.isoformat(), "total": total, "payment": payment}


def write(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    for split, count in RECEIPTS.items():
        lines = []
        for number in range(count):
            (picture, fields), name = receipt(draw), f"images/{split}-{number}.png"
            picture.save(folder / name)
            lines.append(json.dumps({"image": name, "question": QUESTION, "answer": fields}))
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
