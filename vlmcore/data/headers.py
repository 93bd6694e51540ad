"""A table's rows as records under its header, whichever kind of file held the cells."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from vlmcore.data.fields import normal
from vlmcore.data.rows import IsHeader
from vlmcore.data.text import FENCE
from vlmcore.errors import RowError

HEADER_WITHIN_LINES = 30
PAIRS = (
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "output"),
    ("query", "response"),
    ("input", "output"),
)
_LONGEST_NAME = 200
_USUAL_NAMES = frozenset(name for pair in PAIRS for name in pair)
_NO_NAME = re.compile(r"[\d.,-]+|.*[.?!]", re.DOTALL)  # a number or a sentence

Skipped = Callable[[str], None]
"""Is told of each part of a file that is not read."""


def pass_over_titles(
    above: Sequence[Sequence[str]], header: Sequence[str], where: str, skipped: Skipped
) -> None:
    """The header at `where` may be a row, of a table whose own header was not understood."""
    *widths, width = (len(list(filter(str.strip, row))) for row in (*above, header))
    if len(widths) > 1 and min(widths[-2:]) >= width > 1:
        raise ValueError(
            f"{where} looks like the header, and what stands above it looks like rows. Take that "
            "out or, if the table starts there, name its columns in data.columns."
        )
    if any(widths):
        skipped(f"what stands above the header in {where}")


def column_names(cells: list[str]) -> list[str]:
    while not cells[-1].strip():
        cells.pop()
    [(name, count)] = Counter(filter(None, map(normal, cells))).most_common(1)
    if count > 1:
        raise ValueError(f"two columns are named {name!r}")
    return cells


def holds_names(cells: Iterable[Any], names: Iterable[str]) -> bool:
    """Whether two cells are the names of columns. One cell that says `question` is a row's."""
    found = {c.strip().lower() for c in cells if isinstance(c, str) and len(c) <= _LONGEST_NAME}
    return len((found & _USUAL_NAMES) | (found.intersection(names) - {""})) > 1


def under_header(
    rows: Iterable[tuple[int, Sequence[Any]]],
    names: list[str],
    is_header: IsHeader,
    skipped: Skipped,
    unit: str = "line",
    advice: str = "Name every column.",
) -> Iterator[Any]:
    """`rows` have their numbers, which a message calls a `unit`."""
    known = list(map(normal, names))
    for number, cells in rows:
        texts = [str(cell).strip() for cell in cells]
        if "".join(texts) in ("", FENCE):
            continue
        if holds_names(texts, known) or (len(known) == 1 and texts[0].lower() == known[0]):
            if [text.lower() for text in texts] == known + [""] * (len(texts) - len(known)):
                skipped(f"{unit} {number}, which repeats the header")
                continue
            if is_header(texts) and not any(map(_NO_NAME.fullmatch, texts)):
                raise ValueError(
                    f"{unit} {number} ({', '.join(texts)[:200]}) may be a row, or the header of "
                    "another table. Give each table its own file. If it is a row, take it out, or "
                    "save the rows as JSON Lines."
                )
        if any(texts[len(names) :]):
            yield RowError(f"it has {len(cells)} cells and the header {len(names)}. {advice}")
        else:
            yield dict(zip(names, chain(cells, repeat("")), strict=False))
