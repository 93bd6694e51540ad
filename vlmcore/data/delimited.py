"""The records of CSV and TSV, as spreadsheets save them and people type them."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import IO, Any

from vlmcore.data import limits
from vlmcore.data.rows import IsHeader, normal
from vlmcore.data.text import FENCE, Lines, require_utf_8
from vlmcore.errors import RowError

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 30
_LONGEST_HEADER = 2**20


def read_table(text: IO[str], is_header: IsHeader, columns: str) -> Iterator[Any]:
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    lines = Lines(text, lambda line: sum(map(line.count, _SEPARATORS)))
    if (separator := _find_header(lines, is_header, columns)) is None:
        return
    # "a, b" is typed by hand. Where the header has no such spaces, a cell's own are kept.
    spaced = f"{separator} " in lines.last
    names = _read_header(lines, separator)
    titles = list(map(normal, names))
    for cells in _rows(lines, separator, spaced, len(names)):
        if "".join(cells).strip() in ("", FENCE):
            continue
        if normal(cells[0]) == titles[0] and list(map(normal, cells[: len(names)])) == titles:
            continue  # files that were joined repeat their header
        if "".join(cells[len(names) :]).strip():
            yield RowError(
                f"it has {len(cells)} cells and the header {len(names)}. "
                f"Put quotes around text that holds {separator!r}, and name every column."
            )
        else:
            yield dict(zip(names, chain(cells, repeat("")), strict=False))


def _find_header(lines: Lines, is_header: IsHeader, columns: str) -> str | None:
    """Reads up to the header's first line, and returns its separator. An empty file has none."""
    first = ""
    for line in islice(_filled(lines), _HEADER_WITHIN_LINES):
        first = first or line.strip()[:200]
        for separator in _SEPARATORS:
            cells = csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True)
            if is_header(next(cells, [])):
                return separator
    if not first:
        return None
    require_utf_8(first, "its first line")
    raise ValueError(f"found no header. The first line is {first!r}. {columns}")


def _filled(lines: Lines) -> Iterator[str]:
    for line in lines:
        lines.end_row()
        if line.strip():
            yield line


def _read_header(lines: Lines, separator: str) -> list[str]:
    """A name may hold a line break, so the header may go on past its first line."""
    cells = next(csv.reader(chain([lines.last], lines), delimiter=separator, skipinitialspace=True))
    while not cells[-1].strip():
        cells.pop()
    [(name, count)] = Counter(filter(None, map(normal, cells))).most_common(1)
    if count > 1:
        raise ValueError(f"two columns are named {name!r}")
    return cells


def _rows(lines: Lines, separator: str, spaced: bool, width: int) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        lines.end_row()
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Scripts write TSV without quoting, so there a cell may start with a quotation.
            cells = lines.last.removesuffix("\n").split("\t")
            if separator != "\t" or lines.number != lines.row_start or len(cells) != width:
                raise ValueError(
                    f"line {lines.row_start} has a stray or unclosed quote ({error}). Put quotes "
                    'around the whole cell, and write each quote inside it as "".'
                ) from None
            yield cells
