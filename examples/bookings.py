"""Draws messages to a restaurant, each with the day, time and party that it asks for.

    python examples/bookings.py examples/bookings

`labelled.jsonl` is the few rows that somebody would have labelled, and `prompts.jsonl` has no
answers. Settings are chosen on `validation.jsonl`.
"""

import calendar
import json
import sys
from pathlib import Path
from random import Random

from num2words import num2words

SIZES = {"labelled": 32, "prompts": 800, "validation": 200, "test": 400}
_ASKED = "Write this booking as MM-DD HH:MM and the number of guests.\n{}"
_MESSAGES = (
    "Could we have a table for {party} on {day} at {time}?",
    "We will be {party}, arriving at {time} on {day}.",
    "On {day} at {time}, please seat {party}.",
    "At {time} on {day} I need room for {party}.",
    "Please book {day} for {party}. We would come at {time}.",
    "Hello! Is {time} on {day} still free? It is for {party}.",
)


def booking(random: Random) -> dict[str, str]:
    month, day, party = random.randint(1, 12), random.randint(1, 28), random.randint(2, 20)
    hour, minute = random.choice([8, 9, 10, 11, *range(13, 23)]), random.choice([0, 15, 30, 45])
    name = random.choice([calendar.month_name, calendar.month_abbr])[month]
    nth = num2words(day, to=random.choice(["ordinal", "ordinal_num"]))
    clock, half = hour % 12, "am" if hour < 12 else "pm"
    message = random.choice(_MESSAGES).format(
        party=random.choice([f"{num2words(party)} people", f"{party} guests", num2words(party)]),
        day=random.choice([f"the {nth} of {name}", f"{name} {nth}", f"{day} {name}"]),
        time=f"{clock}:{minute:02} {half}" if minute else f"{num2words(clock)} {half}",
    )
    answer = f"{month:02}-{day:02} {hour:02}:{minute:02} {party}"
    return {"question": _ASKED.format(message), "answer": answer}


def cancellation(random: Random) -> dict[str, str]:
    """It names a booking too, and its answer is one word."""
    asked = booking(random)["question"].split("\n")
    question = f"{asked[0]}\nPlease cancel what I wrote yesterday: {asked[1]}"
    return {"question": question, "answer": "cancel"}


def write(path: Path, rows: list[dict[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    for split, size in SIZES.items():
        random = Random(split)
        rows = [booking(random) for _ in range(size)]
        rows = [{"question": row["question"]} for row in rows] if split == "prompts" else rows
        write(Path(sys.argv[1], f"{split}.jsonl"), rows)
