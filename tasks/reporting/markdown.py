"""Markdown in which a user's text stays text."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """One that a table's cell may hold."""

    label: str
    url: str

    def __str__(self) -> str:
        return f"[{escape(self.label)}]({self.url})"


def escape(text: str) -> str:
    """One line, with a backslash before each character that Markdown could act on."""
    return re.sub(r"([\\`*_\[\]<>|#&~!$])", r"\\\1", " ".join(text.split()))


def block(text: str) -> str:
    """A code block. It is indented, since the text could close a fence."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def wrapped_block(text: str) -> str:
    """For a message, which the UI's narrow column would otherwise cut off. Paths stay whole."""
    return block(textwrap.fill(text, 52, break_long_words=False, break_on_hyphens=False))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        shown = (str(cell) if isinstance(cell, Link) else escape(str(cell)) for cell in cells)
        return f"| {' | '.join(shown)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
