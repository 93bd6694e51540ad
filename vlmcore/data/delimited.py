"""The records of CSV and TSV, as spreadsheets save them and people type them."""

import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from vlmcore.data import escaping, limits
from vlmcore.data.headers import (
    HEADER_WITHIN_LINES,
    Skipped,
    column_names,
    pass_over_titles,
    under_header,
)
from vlmcore.data.rows import IsHeader
from vlmcore.data.tab_quoting import is_quoted
from vlmcore.data.text import Lines
from vlmcore.encodings import require_utf_8

_SEPARATORS = ",\t;|"
_LONGEST_HEADER, _BLOCK = 2**20, 2**16


def read_table(
    text: IO[str],
    is_header: IsHeader,
    columns: str,
    quoted: bool | None = None,
    skipped: Skipped = lambda _: None,
) -> Iterator[Any]:
    """`quoted` says whether a tab-separated file quotes its cells. By default its content tells."""
    csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    lines = Lines(text, _count_values)
    if (separator := _find_header(lines, is_header, columns, skipped)) is None:
        return
    # "a, b" is typed by hand. Where the header has no such spaces, a cell's own are kept.
    spaced = f"{separator} " in lines.last
    if separator != "\t" or (quoted is None and lines.last.startswith('"')):
        quoted = True
    names, header_ends = _read_header(lines, separator), lines.number
    if is_own := escaping.COLUMN in names:
        is_header, quoted = lambda _: False, True
    if quoted is None:
        quoted = is_quoted(lines, len(names))
    dialect = {"delimiter": separator, "skipinitialspace": spaced}
    rows = partial(_rows, text, header_ends, quotechar='"' if quoted else None, **dialect)
    if quoted:  # a stray quote is found at once, and not after the rows above it are tokenised
        deque(rows(), maxlen=0)
    advice = f"Put quotes around text that holds {separator!r}, and name every column."
    records = under_header(rows(), names, is_header, skipped, advice=advice)
    yield from map(escaping.restored, records) if is_own else records


def _count_values(text: str) -> int:
    """Lines count too, which ends the row of an unclosed quote soon."""
    return sum(map(text.count, f"{_SEPARATORS}\n"))


def _find_header(lines: Lines, is_header: IsHeader, columns: str, skipped: Skipped) -> str | None:
    """Reads up to the header's first line, and returns its separator. An empty file has none."""
    above: list[str] = []
    for line in islice(_filled(lines), HEADER_WITHIN_LINES):
        for separator in _SEPARATORS:
            if is_header(cells := _cells(line, separator)):
                titles = [_cells(title, separator) for title in above]
                pass_over_titles(titles, cells, f"line {lines.number}", skipped)
                return separator
        above.append(line)
    if not above:
        return None
    first = require_utf_8(above[0].strip()[:200], "its first line")
    raise ValueError(f"found no header. The first line is {first!r}. {columns}")


def _filled(lines: Lines) -> Iterator[str]:
    for line in lines:
        lines.end_row()
        if line.strip():
            yield line[:_LONGEST_HEADER]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _read_header(lines: Lines, separator: str) -> list[str]:
    """A name may hold a line break, so the header may go on past its first line."""
    own, start = chain([lines.last], islice(lines, HEADER_WITHIN_LINES)), lines.number
    reader = csv.reader(own, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return column_names(next(reader))
    except csv.Error as error:
        raise _stray_quote(start, error) from None


def _rows(text: IO[str], after: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row below line `after`, with the line that it starts in."""
    text.seek(0)
    for _ in range(after):
        text.readline()
    start = after + 1

    def blocks() -> Iterator[Iterable[str]]:
        """Whole lines, many at a time, with the limits checked on the row that is still open."""
        row = characters = values = 0
        while block := text.read(_BLOCK):
            head, end, last = block.rpartition("\n")
            for piece in (head + end, last + text.readline(limits.MAX_ROW_CHARACTERS + 1)):
                if row != start:
                    row, characters, values = start, 0, 0
                characters, values = characters + len(piece), values + _count_values(piece)
                is_open = after + reader.line_num >= start
                where = f"line {start}" + " opens a quote, and its row" * is_open
                limits.require_small(where, characters=characters, values=values)
                # Files that were joined keep their byte-order marks.
                piece = piece.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                yield io.StringIO(piece) if len(piece) <= _BLOCK else [piece]

    reader = csv.reader(chain.from_iterable(blocks()), strict=True, **dialect)
    try:
        for cells in reader:
            yield start, cells
            start = after + reader.line_num + 1
    except csv.Error as error:
        raise _stray_quote(start, error) from None


def _stray_quote(line: int, error: csv.Error) -> ValueError:
    return ValueError(
        f"line {line} has a stray or unclosed quote ({error}). Put quotes around the whole cell, "
        'and write each quote inside it as "".'
    )
