"""A file's bytes as text, and its lines within the limits on a row."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

from vlmcore.data import limits
from vlmcore.errors import InputError

FENCE = "```"  # comes along when rows are copied from a chat or a README


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The file's bytes, unzipped. Whatever fails while it is read is reported under its name."""
    try:
        with (gzip.open if path.suffix.lower() in (".gz", ".tgz") else open)(path, "rb") as raw:
            yield raw
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


class Lines:
    """A text's lines. Its reader says where rows end, since one may take several lines."""

    def __init__(self, text: IO[str], count_values: Callable[[str], int]) -> None:
        self._text, self._count_values = text, count_values
        self.number, self.last = 0, ""
        self.end_row()

    def end_row(self) -> None:
        self.row_start, self._characters, self._values = self.number + 1, 0, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(limits.MAX_ROW_CHARACTERS + 1 - self._characters)):
            raise StopIteration
        self.number += 1
        self._characters += len(line)
        if self._characters > 2**12:  # few rows are long enough to need counting
            self._values += self._count_values(line)
            row = f"line {self.row_start}"
            row += "" if self.number == self.row_start else " opens a quote, and its row"
            limits.require_small(row, characters=self._characters, values=self._values)
        self.last = line.removeprefix("\ufeff")  # files that were joined keep their marks
        return self.last
