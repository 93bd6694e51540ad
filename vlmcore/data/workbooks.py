"""The records of an Excel workbook, with each cell's value and not its display format."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from vlmcore.data import limits
from vlmcore.data.headers import (
    HEADER_WITHIN_LINES,
    Skipped,
    column_names,
    pass_over_titles,
    under_header,
)
from vlmcore.data.rows import IsHeader
from vlmcore.data.sources import by_split
from vlmcore.data.values import spelled

_FILLED_CELL = re.compile(rb"""\sr=["']([A-Za-z]{1,9})(\d{1,9})["'][^<>]*+(?<!/)>""")
_Rows = Iterator[tuple[int, list[Any]]]


@dataclass(frozen=True)
class _Fault:
    """A cell such as `#N/A`. It is no text, so a row that needs it is rejected."""

    shown: str

    def __str__(self) -> str:
        return self.shown


def read_workbook(raw: Any, is_header: IsHeader, columns: str, skipped: Skipped) -> Iterator[Any]:
    """The rows of every visible sheet that has a header."""
    try:
        _check_archive(raw, skipped)
        raw.seek(0)
        with CalamineWorkbook.from_filelike(raw) as book:
            yield from _records(book, is_header, columns, skipped)
    except (zipfile.BadZipFile, CalamineError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"it is damaged, has a password, or is no workbook ({error})") from None


def _check_archive(raw: Any, skipped: Skipped) -> None:
    """calamine holds a sheet as one rectangle, and ends the process if that does not fit."""
    with zipfile.ZipFile(raw) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
        limits.require_small("unpacked, it", size=sum(part.file_size for part in parts))
        if len(parts) < len(archive.infolist()):
            skipped("the pictures inside it. Name their files in an image column")
        for part in parts:
            width, height = 0, 0
            for cell in _FILLED_CELL.finditer(archive.read(part)):
                width, height = max(width, _column(cell[1])), max(height, int(cell[2]))
                if width * height > limits.MAX_SHEET_CELLS:
                    raise ValueError(
                        f"with the cell {(cell[1] + cell[2]).decode()}, a sheet is past the limit "
                        f"of {limits.MAX_SHEET_CELLS:,} cells. Clear stray cells, or use CSV."
                    )


@lru_cache(maxsize=1024)
def _column(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - 64, letters.upper(), 0)


def _records(book: Any, is_header: IsHeader, columns: str, skipped: Skipped) -> Iterator[Any]:
    visible = [sheet for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    names = [sheet.name for sheet in visible]
    if len(splits := by_split({name: [name] for name in names})) > 1:
        one, other, *_ = (found[0] for found in splits.values())
        raise ValueError(f"the sheets {one!r} and {other!r} are splits. Give each its own file.")
    has_header = False
    for name in book.sheet_names:
        if name not in names:
            skipped(f"the hidden sheet {name!r}")
            continue
        rows, unit = _rows(book, name), f"sheet {name!r} row"
        above: list[list[str]] = []
        for number, cells in islice(rows, HEADER_WITHIN_LINES):
            if is_header(texts := list(map(spelled, cells))):
                has_header = True
                pass_over_titles(above, texts, f"{unit} {number}", skipped)
                yield from under_header(rows, column_names(texts), is_header, skipped, unit)
                break
            above.append(texts)
        else:
            if above:
                skipped(f"the sheet {name!r}, which has no header")
    if not has_header:
        raise ValueError(f"found no header in {', '.join(map(repr, names))}. {columns}")


def _rows(book: Any, name: str) -> _Rows:
    """Those that hold something, by number. Cells that are merged downwards share their value."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    filled = [(n, row) for n, row in enumerate(rows, 1) if any(cell != "" for cell in row)]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return ((number, list(map(_value, row))) for number, row in filled)


def _value(cell: Any) -> Any:
    if isinstance(cell, CellError):
        return _Fault(cell.value)
    if not isinstance(cell, float):
        return cell
    # Past Excel's 15 digits, a formula's result is noise.
    shown = cell if cell.is_integer() else float(f"{cell:.15g}")
    return int(shown) if shown.is_integer() and abs(shown) <= 2**53 else shown
