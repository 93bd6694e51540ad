"""Finding the boxes that are written out in a row's text, among its other numbers."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from vlmcore.data.rows import Part, ToolCall, Turn

Coordinates = tuple[float, ...]

_NUMBER, _GAP = r"-?(?:\d{1,9}(?:\.\d{1,20})?|\.\d{1,20})", r"\s{0,20}"
_TWO = rf"{_GAP}{_NUMBER}{_GAP},{_GAP}{_NUMBER}{_GAP}"
_LOOSE = rf"{_GAP}{_NUMBER}(?:[,\s]{{1,20}}{_NUMBER}){{3}}{_GAP}"
_CORNERS = rf"[\"']?,?{_GAP}[\"']?".join(
    rf"{axis}_?(?:{names})[\"']?\s?[:=]\s?[\"']?{_NUMBER}"
    for names in ("[01]|min", "[12]|max")
    for axis in "xy"
)
_FOUR = rf"[(\[]{_LOOSE}[)\]]|\A{_TWO},{_TWO}\Z|(?<=box>){_LOOSE}(?=<)|{_CORNERS}"
_UP_TO = r"\s?,\s?| to |[^\d()]{0,12}(?:bottom|lower)[ -]right[^\d()]{0,16}"
_PAIRS = rf"\({_TWO}\)(?:(?:{_UP_TO})\({_TWO}\))+|\[{_GAP}\[{_TWO}\],{_GAP}\[{_TWO}\]{_GAP}\]"
_POINT = rf"(?<=<\|box_start\|>)\({_TWO}\)|point(?:_2d)?[\"']\s?:\s?\[{_TWO}\]"
_WRITTEN = re.compile(f"{_FOUR}|{_PAIRS}|{_POINT}")
_ONLY_PAIRS = re.compile(_PAIRS)
_COORDINATE = re.compile(rf"(?<![\w.]){_NUMBER}")
_KEY = rf"[\"'](?!{_CORNERS}|{_POINT})(?P<key>[\w -]{{1,40}})[\"']\s?:|(?P<end>\}})"
_KEY_OR_WRITTEN = re.compile(f"{_WRITTEN.pattern}|{_KEY}")
_BOX_KEY = re.compile(r"box|point|rect|region|coord|position|location|bounds", re.IGNORECASE)


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_NAMES_BOXES = _words(
    r"bbox(es)?|bounding|box_(2d|start)|point_2d|box(es)?(?=[\"']\s?:|>)"
    r"|x_?(1|min)\W.{0,20}y_?(1|min)|locate|locali[sz]e|detect|where(?= is| are|'s)"
)
_NAMES_DATA = _words(
    r"values|numbers|data|series|totals|counts|scores|percentages|quartiles|matrix|vector|rgba"
    r"|charts?|graphs?|plots?|bars|quarters?|quarterly"
)
_HINTS = _words(r"find|region|coordinates?|box(es)?|position|location")


def written_in(turns: Sequence[Turn]) -> list[str]:
    """All that is spelled as a box or a point is."""
    return [match[0] for text in _texts(turns) for match in _matches(text)]


def meaning_of(turns: Sequence[Turn], written: Sequence[str]) -> Literal["boxes", "data"] | None:
    """What the row's words say that those numbers are, the plainest words first."""
    text = "\n".join(_texts(turns))
    if _NAMES_BOXES.search(text):
        return "boxes"
    if _NAMES_DATA.search(text):
        return "data"
    is_geometry = all(map(_ONLY_PAIRS.fullmatch, written))  # "Find the slope of (1, 2), (3, 4)"
    return "boxes" if _HINTS.search(text) and not is_geometry else None


def coordinates_of(written: str) -> Coordinates:
    return tuple(map(float, _COORDINATE.findall(written)))


def rewritten(
    turns: Sequence[Turn], convert: Callable[[Coordinates], Sequence[int]]
) -> tuple[Turn, ...]:
    """With other numbers in each box, and its spelling kept."""

    def in_box(written: str) -> str:
        values = iter(convert(coordinates_of(written)))
        return _COORDINATE.sub(lambda _: str(next(values)), written)

    def in_text(text: str) -> str:
        pieces, end = [], 0
        for match in _matches(text):
            pieces += [text[end : match.start()], in_box(match[0])]
            end = match.end()
        return "".join([*pieces, text[end:]])

    def in_part(part: Part) -> Part:
        return type(part)(in_text(part)) if isinstance(part, str) else part

    def in_call(call: ToolCall) -> ToolCall:
        text = in_text(_arguments(call))
        is_text = isinstance(call.arguments, str)
        return replace(call, arguments=text if is_text else json.loads(text))

    return tuple(
        replace(
            turn,
            parts=tuple(map(in_part, turn.parts)),
            reasoning=in_text(turn.reasoning),
            calls=tuple(map(in_call, turn.calls)),
        )
        for turn in turns
    )


def _matches(text: str) -> list[re.Match[str]]:
    """Beside a key such as `bbox_2d`, the lists under other keys are no boxes."""
    if not _WRITTEN.search(text):
        return []
    found = list(_under_keys(text))
    if any(_BOX_KEY.search(key) for key, _ in found):
        found = [(key, match) for key, match in found if not key or _BOX_KEY.search(key + match[0])]
    return [match for _, match in found]


def _under_keys(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    key = ""
    for match in _KEY_OR_WRITTEN.finditer(text):
        if match["key"] or match["end"]:
            key = match["key"] or ""
        else:
            yield key, match


def _texts(turns: Sequence[Turn]) -> list[str]:
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    texts += [turn.reasoning for turn in turns]
    return texts + [_arguments(call) for turn in turns for call in turn.calls]


def _arguments(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
