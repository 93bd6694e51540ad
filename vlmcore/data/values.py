"""A row's single values: as text, as a label, and as a message quotes them."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from vlmcore.encodings import require_utf_8
from vlmcore.errors import RowError

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_KINDS: dict[type, str] = {
    type(None): "null",
    str: "text",
    list: "a list",
    dict: "an object",
    bytes: "bytes",
}
_SCALARS = (str, int, float, Decimal, date, time, timedelta, UUID)


class TypedNumber(float):
    """A JSON number that Python would spell differently, such as `1.50` or `1e3`."""

    text: str


class ClassName(str):
    """The name of a `ClassLabel`. A flag or an option's index is its number."""

    number: int


class Struct(dict[str, Any]):
    """An object from Arrow, which gives it a null for each key that only other rows have."""


def _number(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    typed = TypedNumber(value)
    typed.text = text
    return typed


JSON = json.JSONDecoder(parse_float=_number)
"""The decoder for rows, whose numbers remember how they were typed."""


def is_scalar(value: Any) -> bool:
    """Whether it is text, a number, true or false, a date or a time."""
    return isinstance(value, _SCALARS)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def to_text(value: Any, what: str) -> str:
    """Text, a number as it was typed, `true` or `false`, or a date or time as in ISO 8601."""
    if isinstance(value, str):
        return require_utf_8(str(value), what)
    if not is_scalar(value) or value != value:
        raise RowError(f"{what} is {kind_of(value)}, not text")
    return spelled(value)


def spelled(value: Any) -> str:
    if isinstance(value, TypedNumber):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, datetime):  # pandas and Excel keep a date as its midnight
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, timedelta):  # pandas has a spelling of its own
        return timedelta.__str__(value)
    return str(value)


def to_json(value: Any, what: str) -> str:
    try:
        return require_utf_8(json.dumps(value, ensure_ascii=False), what)
    except TypeError:
        raise RowError(f"{what} holds a value that JSON cannot spell") from None


def to_flag(value: Any) -> bool | None:
    """True or false as a file may spell it. Anything else gives None."""
    if isinstance(value, ClassName) and value.lower() not in ("true", "false"):
        value = value.number
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def parse_label(value: Any) -> bool:
    if value is None or value == "":
        raise RowError("it has no label")
    if (flag := to_flag(value)) is None:
        raise RowError(f"its label is {quoted(str(value))}, not true, false, 1 or 0")
    return flag


def kind_of(value: Any) -> str:
    return next((name for kind, name in _KINDS.items() if isinstance(value, kind)), str(value)[:50])


def quoted(value: Any, most: int = 50) -> str:
    """At most a line of a value."""
    text = value if isinstance(value, str) else str(value)
    return repr(text if len(text) <= most else f"{text[:most]}…")
