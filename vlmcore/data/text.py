"""A file's bytes as text, and its lines within the limits on a row."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

from vlmcore.data import limits
from vlmcore.errors import InputError

FENCE = "```"  # comes along when rows are copied from a chat or a README


@contextmanager
def reading(path: Path, owner: str = "") -> Iterator[Any]:
    """The file's bytes, unzipped. Whatever fails while it is read is reported under its name."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as raw:
            yield raw
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise InputError(f"{owner}{path}: {getattr(error, 'strerror', None) or error}") from error


def as_text(raw: Any, unmarked: str | None = None) -> IO[str]:
    """`unmarked` is the encoding of a file without a byte-order mark, if that is not UTF-8."""
    found = json.detect_encoding(raw.peek(4)[:4])
    # Bytes that are not text survive as surrogates, so that the row they are in can be named.
    encoding = (found == "utf-8" and unmarked) or found
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def first_bad_byte(text: str) -> int | None:
    """Where `as_text` met a byte that is not of the file's encoding."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


class Lines:
    """A text's lines. Its reader says where rows end, since one may take several lines."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self.number, self.last = 0, ""
        self.end_row()

    def end_row(self, empty: bool = False) -> None:
        self.row_start, self._characters, self._values = self.number + 1, 0, 0
        if not empty:
            self._last_filled = self.number
        elif self.number - self._last_filled > limits.MAX_EMPTY_LINES:
            raise ValueError(
                f"the empty lines after line {self._last_filled} are past the limit of "
                f"{limits.MAX_EMPTY_LINES:,}"
            )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(limits.MAX_ROW_CHARACTERS + 1 - self._characters)):
            raise StopIteration
        self.number += 1
        self._characters += len(line)
        # Few rows are long enough for their values to need counting.
        long = self._characters > 2**16
        self._values += limits.count_values(line) + 1 if long else len(line)
        if long:
            row = f"line {self.row_start}"
            row += "" if self.number == self.row_start else " opens a quote, and its row"
            limits.require_small(self._characters, self._values, row)
        self.last = line.removeprefix("\ufeff")  # files that were joined keep their marks
        return self.last
