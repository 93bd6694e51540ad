"""How large a row may be. Each limit is far above real use, and docs/data.md lists them all."""

from typing import Any

from vlmcore.errors import RowError

MAX_ROW_CHARACTERS = 2**26  # as a text file spells it, with any images as data URIs
MAX_ROW_BYTES = 2**28  # in Parquet or Arrow, or of the images that are stored with it
MAX_ROW_VALUES = 2_000_000
MAX_DEPTH = 64
MAX_TEXT_CHARACTERS = 2_000_000
MAX_TURNS = 2_000
MAX_PARTS = 10_000
MAX_IMAGES = 256
MAX_VIDEOS = 16
MAX_LISTED_FRAMES = 2_048
MAX_ROW_FILES = 1_000  # in a tar file
MAX_SHEET_CELLS = 10_000_000  # from A1 to the last row and column that hold something

TOO_DEEP = f"it is nested too deeply, past the limit of {MAX_DEPTH} levels"


class TooLargeError(RowError):
    """A row past a limit on its size."""


def count_values(text: str, start: int = 0, end: int | None = None) -> int:
    """At most how many values parsing would make. A parsed `[],` takes 25 times its size."""
    return sum(text.count(mark, start, end) for mark in ",[{")


def require_small(row: str, *, characters: int = 0, values: int = 0, size: int = 0) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise TooLargeError(f"{row} is past the limit of {MAX_ROW_CHARACTERS:,} characters")
    if values > MAX_ROW_VALUES:
        raise TooLargeError(f"{row} is past the limit of {MAX_ROW_VALUES:,} values")
    if size > MAX_ROW_BYTES:
        raise TooLargeError(f"{row} is past the limit of {MAX_ROW_BYTES // 2**20} MiB")


def require_at_most(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise TooLargeError(f"it has {count:,} {things}, past the limit of {limit:,}")


def measure(record: Any) -> int:
    """About how many bytes a record holds. It refuses one that is too deep to pickle or print."""
    size, level = 0, [record]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, (str, bytes)):
                size += len(value)
            elif isinstance(value, dict):
                below += value.values()
            elif isinstance(value, (list, tuple)):
                below += value
        if not below:
            return size
        size, level = size + 64 * len(below), below
    raise RowError(TOO_DEEP)
