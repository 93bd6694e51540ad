"""Boxes, from a row's own image to the coordinates that a model family is trained on."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from vlmcore.data.box_units import ROOMY, Sign
from vlmcore.data.images import StoredImage
from vlmcore.data.layouts.grounding import BOX_TAG, NAME_TAG
from vlmcore.data.rows import Box, Markup, Objects, Part, Row, Turn
from vlmcore.data.values import quoted
from vlmcore.data.written_boxes import (
    Coordinates,
    coordinates_of,
    meaning_of,
    rewritten,
    written_in,
)
from vlmcore.errors import RowError

BOX_TOKENS = ("<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>")
_SCALES = {"pixels": None, "thousandths": 1000.0, "fractions": 1.0}
_OVERHANG = 0.02  # of a side: annotations often pass the edge by a pixel or two
_NEAR = 0.9  # of a side
_TAGS = re.compile(f"({NAME_TAG}|{BOX_TAG})")
_TAG_IN_JSON = re.compile(rf"[\"']\s*:\s*\[?\s*{BOX_TAG}")


@dataclass(frozen=True)
class BoxConvention:
    """How a model family writes boxes."""

    extent: Callable[[int, int], tuple[int, int]]  # an image's far corner, from its size
    has_tokens: bool


def with_boxes(
    row: Row, images: Sequence[StoredImage], convention: BoxConvention | None, units: str | None
) -> tuple[Turn, ...]:
    """The row's turns, with its boxes converted. `units` is `data.boxes`."""
    turns = row.turns
    if units is None and convention and images:
        units = _units_found(row, _Converter(images, convention))
    if units in _SCALES and images and written_in(turns):
        convert = partial(_Converter.of(images, convention).unplaced, _SCALES[str(units)])
        turns, others = rewritten(turns, convert), (Turn("assistant", row.references),)
        if rewritten(others, convert) != others:
            raise RowError("it has several right answers with boxes to convert. Keep one of them.")
    if row.objects:
        turns = _filled(turns, row.objects, _Converter.of(images, convention))
    return turns


def needs_converting(row: Row, units: str | None) -> bool:
    return bool(row.objects or (units in _SCALES and row.media and written_in(row.turns)))


@dataclass(frozen=True)
class _Converter:
    images: Sequence[StoredImage]
    convention: BoxConvention

    @classmethod
    def of(cls, images: Sequence[StoredImage], convention: BoxConvention | None) -> "_Converter":
        if convention is None:
            raise RowError(
                "it has boxes to convert, and this model's family has no convention for them. "
                "Write them out as they are to be learned, with data.boxes: as_written."
            )
        if not images:
            raise RowError("it has boxes to convert, and no image")
        return cls(images, convention)

    def __call__(self, box: Box) -> list[int]:
        if box.image >= len(self.images):
            raise RowError(f"a box is in image {box.image}, from 0, and it has {len(self.images)}")
        image, values = self.images[box.image], box.coordinates
        shown = f"its box [{', '.join(f'{value:g}' for value in values)}]"
        if not _is_in_order(values):
            raise RowError(f"{shown} ends before it starts. Give [x1, y1, x2, y2], not a width.")
        own, padded = image["frame"]
        extent, found = self.convention.extent(image["width"], image["height"]), []
        for index, value in enumerate(values):
            axis = index % 2
            share = value / (box.scale or own[axis])
            if not -_OVERHANG <= share <= 1 + _OVERHANG:
                limit = f"0 to {box.scale:g}" if box.scale else f"its image of {own[0]} x {own[1]}"
                raise RowError(f"{shown} lies outside {limit}")
            pixel = min(max(share, 0), 1) * own[axis] + (padded[axis] - own[axis]) // 2
            found.append(round(pixel * extent[axis] / padded[axis]))
        return found

    def unplaced(self, scale: float | None, values: Coordinates) -> list[int]:
        """A box in a row's text does not say which image it is in."""
        first, *others = (self(Box(values, image, scale)) for image in range(len(self.images)))
        if any(other != first for other in others):
            raise RowError(
                "it has boxes in its text and images of several sizes. Say whose each box is, with "
                f"{BOX_TAG} tags and objects.image_id."
            )
        return first


def _units_found(row: Row, convert: _Converter) -> str | None:
    """Those that the files show, if this row has boxes. It leaves its own signs of them."""
    if not (written := written_in(row.turns)):
        return None
    meaning = meaning_of(row.turns, written)
    for text in written if meaning != "data" else ():
        values = coordinates_of(text)
        for sign in (_signs if meaning else _signs_of_unnamed)(values, convert):
            row.box_signs.setdefault(sign, quoted(" ".join(text.split()), 80))
    if meaning != "boxes" and (row.box_units or Sign.UNNAMED_BOX in row.box_signs):
        row.notes.add("four numbers that the row does not call a box are left as they are")
    if meaning != "boxes" or not (units := row.box_units):
        return None
    row.notes.add(f"boxes are converted to the model's units from {units.name}, since {units.why}")
    return units.name


def _signs(values: Coordinates, convert: _Converter) -> list[Sign]:
    if not _is_in_order(values) or set(values) <= {0, 1}:  # the same in any units, or in none
        return []
    if _is_within(values, (1, 1)):
        return [Sign.BOX, Sign.FRACTION]
    sizes = {image["frame"][0] for image in convert.images}
    frames = [
        (x["frame"][0], convert.convention.extent(x["width"], x["height"])) for x in convert.images
    ]
    in_1000, in_image = _is_within(values, (1000, 1000)), any(_is_within(values, x) for x in sizes)
    width, height = max(sizes)
    both = min(width, 1000), min(height, 1000)  # where pixels and thousandths can both lie
    small, large = (both[0] * both[1] <= ROOMY * area for area in (1000**2, width * height))
    small, large = (x and in_1000 and in_image and len(sizes) == 1 for x in (small, large))
    right, bottom = (max(values[axis::2]) >= _NEAR * both[axis] for axis in (0, 1))
    signs = {
        Sign.PAST_1000: not in_1000,
        Sign.PAST_1000_IN_IMAGE: in_image and not in_1000,
        Sign.PAST_IMAGE: in_1000 and not in_image,
        Sign.PAST_MODEL: not any(_is_within(values, extent) for _, extent in frames),
        Sign.SHORT_SIDE: min(both) < 1000,
        Sign.SMALL: small,
        Sign.SMALL_RIGHT: small and right,
        Sign.SMALL_BOTTOM: small and bottom,
        Sign.LARGE: large,
        Sign.LARGE_RIGHT: large and right,
        Sign.LARGE_BOTTOM: large and bottom,
        Sign.RESIZED: any(_differ(*pair, by=0.01) for pair in frames),
        Sign.MUCH_RESIZED: any(_differ(*pair, by=0.1) for pair in frames),
        Sign.NOT_IN_1000: any(_differ((1000, 1000), extent, by=0.01) for _, extent in frames),
    }
    return [Sign.BOX, Sign.WHOLE, *(sign for sign, holds in signs.items() if holds)]


def _signs_of_unnamed(values: Coordinates, convert: _Converter) -> list[Sign]:
    limits = [(1000, 1000), *(image["frame"][0] for image in convert.images)]
    if not (_is_in_order(values) and any(_is_within(values, limit) for limit in limits)):
        return [Sign.UNNAMED]
    is_rising = list(values) == sorted(values)
    return [Sign.UNNAMED, Sign.UNNAMED_BOX, *[Sign.UNNAMED_UNSORTED] * (not is_rising)]


def _is_in_order(values: Coordinates) -> bool:
    return len(values) != 4 or (values[0] <= values[2] and values[1] <= values[3])


def _is_within(values: Coordinates, corner: tuple[int, int]) -> bool:
    return all(max(values[axis::2]) <= corner[axis] * (1 + _OVERHANG) for axis in (0, 1))


def _differ(size: tuple[int, int], other: tuple[int, int], by: float) -> bool:
    return any(abs(b / a - 1) > by for a, b in zip(size, other, strict=True))


def _filled(turns: Sequence[Turn], objects: Objects, convert: _Converter) -> tuple[Turn, ...]:
    """Between the family's box tokens, or as JSON where the tags stand in JSON."""
    in_json = any(_TAG_IN_JSON.search(turn.text) for turn in turns)
    as_tokens = convert.convention.has_tokens and not in_json
    names, boxes = iter(objects.names), map(convert, objects.boxes)
    name_start, name_end, box_start, box_end = map(Markup, BOX_TOKENS)

    def in_part(part: Part) -> list[Part]:
        if not isinstance(part, str):
            return [part]
        found: list[Part] = []
        text, kind = "", type(part)
        for piece in _TAGS.split(part):
            if piece == NAME_TAG:
                marks, piece = (name_start, name_end), next(names)
                piece = json.dumps(piece, ensure_ascii=False)[1:-1] if in_json else piece
            elif piece == BOX_TAG:
                marks, values = (box_start, box_end), next(boxes)
                corners = zip(values[::2], values[1::2], strict=True)
                piece = ",".join(f"({x},{y})" for x, y in corners) if as_tokens else str(values)
            else:
                text += piece
                continue
            if as_tokens:
                found += [kind(text), marks[0], kind(piece), marks[1]]
            text = "" if as_tokens else text + piece
        return [piece for piece in (*found, kind(text)) if piece != ""]

    return tuple(
        replace(turn, parts=tuple(piece for part in turn.parts for piece in in_part(part)))
        for turn in turns
    )
