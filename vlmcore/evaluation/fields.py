"""Answers that are JSON, compared leaf by leaf."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from vlmcore.evaluation.numerals import is_code, number_in
from vlmcore.evaluation.parsing import normal

_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
_START: dict[type, re.Pattern[str]] = {dict: re.compile(r'\{\s*+["}]'), list: re.compile(r"\[")}
_MOST_TRIES = 50
_DEEPEST = 50


class Match(NamedTuple):
    """How many of each field's leaves there are. A field is a path without its places in lists."""

    right: Counter[str]
    given: Counter[str]
    wanted: Counter[str]

    @property
    def f1(self) -> float:
        return 2 * self.right.total() / (self.given.total() + self.wanted.total())


def whole_json(text: str) -> dict[str, Any] | list[Any] | None:
    """If the text is an object or a list, bare or in a code fence."""
    text = re.sub(r"\A```\w*|```\Z", "", text.strip()).strip()
    try:
        return _DECODER.decode(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def json_in(text: str, kind: type) -> Any:
    """The last whole object or list that is inside no other, or None."""
    found, at = None, 0
    for _ in range(_MOST_TRIES):
        if not (start := _START[kind].search(text, at)):
            break
        try:
            found, at = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError:
            at = _end_of_broken(text, start.start())
        except RecursionError:
            break
    return found


def match(given: Any, wanted: Any) -> Match:
    """`given` is None for an answer that has no JSON."""
    said, leaves = {} if given is None else dict(_leaves(given)), dict(_leaves(wanted))
    right = [path for path in leaves if path in said and _is_same(said[path], leaves[path])]
    return Match(*(Counter(map(_field, paths)) for paths in (right, said, leaves)))


def _end_of_broken(text: str, start: int) -> int:
    """So that a part of a broken object is not taken for the answer."""
    depth = 0
    for mark in re.compile(r"[][{}]").finditer(text, start):
        if not (depth := depth + (1 if mark[0] in "[{" else -1)):
            return mark.end()
    return len(text)


def _leaves(value: Any, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if not value or not isinstance(value, dict | list) or len(path) == _DEEPEST:
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, *path, key)


def _field(path: tuple[str | int, ...]) -> str:
    return ".".join(key for key in path if isinstance(key, str))


def _is_same(given: Any, wanted: Any) -> bool:
    """Numbers are held as they were typed. "$3.50" is 3.5, but not "3.50 €"."""
    if not (isinstance(given, str) and isinstance(wanted, str)):
        return given == wanted
    if normal(given) == normal(wanted):
        return True
    one, other = number_in(given), number_in(wanted)
    if not (one and other and one.equals(other)) or is_code(given) or is_code(wanted):
        return False
    is_bare = not (one.unit and other.unit) and one.has_plain_unit and other.has_plain_unit
    return is_bare or one.unit == other.unit
