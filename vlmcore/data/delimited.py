"""The records of CSV and TSV, as spreadsheets save them and people type them."""

import csv
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import IO, Any

from vlmcore.data import limits
from vlmcore.data.rows import IsHeader, normal
from vlmcore.data.text import FENCE, Lines, first_bad_byte
from vlmcore.errors import RowError

_HEADER_WITHIN_LINES = 30
_LONGEST_HEADER = 2**20


def read_table(text: IO[str], is_header: IsHeader, columns: str) -> Iterator[Any]:
    """A cell that a short row lacks is `None`."""
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    lines = Lines(text)
    if (separator := _find_header(lines, is_header, columns)) is None:
        return
    rows = _rows(lines, separator)
    header = next(rows)
    titles = list(map(normal, header))
    names = _names(header)
    for cells in rows:
        filled = "".join(cells).strip()
        # Files that were joined repeat their header.
        is_header_again = normal(cells[0]) == titles[0] if cells else False
        if filled in ("", FENCE) or (is_header_again and list(map(normal, cells)) == titles):
            lines.end_row(empty=True)
            continue
        lines.end_row()
        if "".join(cells[len(names) :]).strip():
            yield RowError(
                f"it has {len(cells)} cells and the header {len(names)}. "
                f"Put quotes around text that holds {separator!r}."
            )
        else:
            yield dict(zip(names, chain(cells, repeat(None)), strict=False))


def _find_header(lines: Lines, is_header: IsHeader, columns: str) -> str | None:
    """Reads up to the header's first line, and returns its separator. An empty file has none."""
    first = ""
    for line in islice(_filled(lines), _HEADER_WITHIN_LINES):
        first = first or line.strip()[:200]
        for separator in ",\t;|":
            cells = csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)
            if is_header(next(cells, [])):
                return separator
    if not first:
        return None
    if first_bad_byte(first) is not None:
        columns = f"It is not UTF-8 text. {columns}"
    raise ValueError(f"found no header. The first line is {first!r}. {columns}")


def _filled(lines: Lines) -> Iterator[str]:
    for line in lines:
        lines.end_row(empty=not line.strip())
        if line.strip():
            yield line


def _rows(lines: Lines, separator: str) -> Iterator[list[str]]:
    """From the header on."""
    header = lines.last
    # "a, b" is typed by hand. Where the header has no such spaces, a cell's own are kept.
    spaced = f"{separator} " in header
    body = chain([header], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    start = lines.number
    while True:
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Scripts write TSV without quoting, so there a cell may start with a quotation.
            is_plain = separator == "\t" and lines.number == start
            if not (is_plain and lines.last.count("\t") == header.count("\t")):
                raise ValueError(
                    f"line {start} has a stray or unclosed quote ({error}). Put quotes around "
                    'the whole cell, and write each quote inside it as "".'
                ) from None
            yield lines.last.removesuffix("\n").split("\t")
        start = lines.number + 1


def _names(header: list[str]) -> list[str]:
    names = [name if name.strip() else f"column {n}" for n, name in enumerate(header, 1)]
    seen = set()
    for name in map(normal, names):
        if name in seen:
            raise ValueError(f"two columns are named {name!r}")
        seen.add(name)
    return names
