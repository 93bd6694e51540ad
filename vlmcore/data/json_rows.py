"""The records of JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from vlmcore.data import limits
from vlmcore.data.json_stream import COMMENTS, UNPARSABLE, JsonStream, fault
from vlmcore.data.rows import IsHeader
from vlmcore.data.text import Lines
from vlmcore.errors import RowError

_OPENS_DOCUMENT = re.compile(r"\[|\{\s*$")
_KEYS_BEFORE_ROWS, _ITEMS_BESIDE_ROWS = 1000, 200_000  # with more, an object is no wrapper


def read_json(text: IO[str], is_document: bool, is_header: IsHeader) -> Iterator[Any]:
    """A file that is named as JSON Lines often holds an array, or indented rows."""
    filled = filter(_is_filled, map(str.strip, text.read(4096).splitlines()))
    is_document = is_document or bool(_OPENS_DOCUMENT.match(next(filled, "")))
    text.seek(0)
    return _documents(JsonStream(text), is_header) if is_document else _lines(Lines(text))


def _is_filled(line: str) -> bool:
    return bool(line) and not line.startswith(COMMENTS)


def _lines(lines: Lines) -> Iterator[Any]:
    for line in map(str.strip, lines):
        is_filled = _is_filled(line)
        lines.end_row(empty=not is_filled)
        if is_filled:
            try:
                yield json.loads(line.removesuffix(","))
            except json.JSONDecodeError as error:
                yield RowError(f"{fault(error)} at line {lines.number} column {error.colno}")
            except (RecursionError, ValueError):
                yield RowError(UNPARSABLE)


def _documents(stream: JsonStream, is_header: IsHeader) -> Iterator[Any]:
    """An array of rows, an object around the rows, or rows one after another."""
    while first := stream.peek():
        if first == "[":
            yield from stream.items()
            continue
        try:
            yield from _unwrapped(stream.value(), is_header)
        except limits.TooLargeError as error:
            if first != "{":
                raise
            yield from _unwrapped_in_passing(stream, is_header, error)


def _is_row(value: Any, is_header: IsHeader) -> bool:
    return isinstance(value, dict) and is_header(list(value))


def _unwrapped(value: Any, is_header: IsHeader) -> list[Any]:
    if not isinstance(value, dict) or not value:
        return [value]
    inner = list(value.values())
    if is_header(list(value)):
        # This is what pandas writes unless told otherwise: each column by row number.
        if all(isinstance(column, dict) and column.keys() == inner[0].keys() for column in inner):
            return [{name: column[row] for name, column in value.items()} for row in inner[0]]
        return [value]
    arrays = [v for v in inner if isinstance(v, list) and v and _is_row(v[0], is_header)]
    if len(arrays) == 1:
        return arrays[0]
    return inner if all(_is_row(row, is_header) for row in inner) else [value]


def _unwrapped_in_passing(
    stream: JsonStream, is_header: IsHeader, too_large: Exception
) -> Iterator[Any]:
    """An object that is too large for one row may still be a wrapper around many."""
    array, has_rows = None, False
    for number, key in enumerate(stream.keys()):
        if not has_rows and number > _KEYS_BEFORE_ROWS:
            break
        if stream.peek() != "[":
            if _is_row(value := stream.value(), is_header) or (has_rows and array is None):
                has_rows = True
                yield value
        elif _is_row(first := next(items := stream.items(), None), is_header):
            if array is not None:
                raise ValueError(f"both {array!r} and {key!r} hold rows. Give each its own file.")
            array, has_rows = key, True
            yield first
            yield from items
        elif any(True for _ in islice(items, _ITEMS_BESIDE_ROWS, None)):
            raise too_large
    if not has_rows:
        raise too_large
