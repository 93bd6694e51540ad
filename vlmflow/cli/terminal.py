"""Lines and tables on the terminal. Whatever came from a user is printed as plain text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
_COLOURS = {"completed": "green", "reused": "cyan", "reuse": "cyan", "failed": "red"}


def coloured(state: str) -> Text:
    return Text(state, _COLOURS.get(state, "yellow"))


def printable(text: str) -> str:
    """Without the control characters through which a row could steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def show_line(text: str, style: str | None = None) -> None:
    out.print(printable(text), style=style, soft_wrap=True)


def show_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*(header or ()), box=None, show_header=bool(header), pad_edge=not header)
    for row in rows:
        table.add_row(*(c if isinstance(c, Text) else Text(printable(str(c))) for c in row))
    for column in table.columns:
        column.overflow = "fold"
    out.print(table)
