"""A pattern such as `data.prompt` filled from a row. A value is never read as a pattern itself."""

from collections.abc import Mapping
from typing import Any

from vlmcore.config.patterns import parse_pattern
from vlmcore.data.fields import Fields
from vlmcore.data.values import to_text
from vlmcore.data.writing import json_text
from vlmcore.errors import RowError


def fill(pattern: str, fields: Fields, setting: str, given: Mapping[str, str] | None = None) -> str:
    """`given` holds the text of columns that their layout has already spelled."""
    pieces = []
    for piece in parse_pattern(pattern):
        if isinstance(piece, str):
            pieces.append(piece)
        elif given and piece.column in given:
            pieces.append(given[piece.column])
        else:
            value = _look_up(fields, piece.column, f"{piece.column!r} ({setting})")
            pieces.append(_spelled(value, piece.width, piece.column))
    return "".join(pieces).strip("\n")  # which an empty first or last column leaves


def _look_up(fields: Fields, column: str, what: str) -> Any:
    """`{meta.title}` is a key inside an object."""
    if column in fields.names:
        return fields.get(column)
    outer, _, inner = column.partition(".")
    if inner and isinstance(fields.peek(outer), dict):
        return _look_up(fields.child(outer), inner, what)
    raise RowError(f"it has no {what}. {fields.describe()}")


def _spelled(value: Any, width: int, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return to_text("\n".join(value), column)
    if isinstance(value, list | dict):
        return json_text(value, column)
    text = to_text(value, column)
    # pandas writes 12 as 12.0 in a column with a gap.
    return text.strip().removesuffix(".0").zfill(width) if width else text
