"""What the boxes in a run's files count in, where `data.boxes` does not say.

One box seldom tells. So rows are first prepared as written, and each leaves the signs that its
boxes give. If all the files' signs point to the same units, the rows are prepared again in those.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from vlmcore.errors import InputError

_ENOUGH_ROWS = 16  # that stay within a limit, where each does so by chance with at most ROOMY
ROOMY = 0.6
_ENOUGH_UNNAMED = 8  # four random numbers are in a box's order once in four times
_FEW = 0.2  # so many boxes may pass their images' edges through careless labelling


@dataclass(frozen=True)
class BoxUnits:
    """What the files show that the boxes in their text count in."""

    name: str  # as in `data.boxes`
    why: str


class Sign(StrEnum):
    """What may be true of a row."""

    BOX = auto()
    FRACTION = auto()  # its box lies within 0 to 1
    WHOLE = auto()  # it does not
    PAST_1000 = auto()
    PAST_1000_IN_IMAGE = auto()
    PAST_IMAGE = auto()  # and within 1,000
    PAST_MODEL = auto()  # so it is not in the model's units already
    SHORT_SIDE = auto()  # its image has a side that thousandths could pass
    SMALL = auto()  # its image leaves thousandths much room to pass it
    SMALL_RIGHT = auto()  # and its box is near that edge
    SMALL_BOTTOM = auto()
    LARGE = auto()  # its image leaves pixels much room to pass 1,000
    LARGE_RIGHT = auto()  # and its box is near 1,000, or the edge if that comes first
    LARGE_BOTTOM = auto()
    RESIZED = auto()  # the model does not count in its image's pixels
    MUCH_RESIZED = auto()  # and that is not just by rounding
    NOT_IN_1000 = auto()  # the model does not count to 1,000
    SEEN_AS_WRITTEN = auto()  # by a reward or metric of the user's own
    UNNAMED = auto()  # it has four numbers, and no word that says what they are
    UNNAMED_BOX = auto()  # they could be a box
    UNNAMED_UNSORTED = auto()  # and are no rising series


# For each of the units, the sign that they are not the model's.
_DIFFERS = {"pixels": Sign.RESIZED, "thousandths": Sign.NOT_IN_1000, "fractions": Sign.FRACTION}

Evidence = dict[str, dict[str, dict[str, Any]]]
"""By file and sign: how many `rows` give it, and the `first` one's box and place."""


def evidence_of(signs: Mapping[str, str], file: str, row: int) -> Evidence:
    """Of one row, from its signs and the box that gave each."""
    own = {sign: {"rows": 1, "first": f"{box} in {file} row {row}"} for sign, box in signs.items()}
    return {file: own} if own else {}


def add_evidence(evidence: Evidence, later: Evidence) -> None:
    for file, signs in later.items():
        own = evidence.setdefault(file, {})
        for sign, found in signs.items():
            own.setdefault(sign, found | {"rows": 0})["rows"] += found["rows"]


def units_shown(splits: Iterable[Evidence]) -> BoxUnits | None:
    """None if the rows are right as written. Raises `InputError` if the files leave it open."""
    files: Evidence = {}
    pooled: Evidence = {}
    for split in splits:
        add_evidence(files, split)
    for signs in files.values():
        _refuse_unnamed(signs)
        add_evidence(pooled, {"": signs})
    if Sign.BOX not in (signs := pooled.get("", {})):
        return None
    shown: dict[str, str] = {}
    for own in (*files.values(), signs):
        shown = _shown_by(own) | shown
    if len(shown) > 1:
        raise _ask(
            "the boxes in the rows' text do not all count in the same units: "
            + "; ".join(f"in {name}, as {why}" for name, why in shown.items()),
            "Bring them to the same units or, if only a few boxes are wrong, set",
        )
    if shown and not _contradicts(signs, *shown):
        units = BoxUnits(*shown.popitem())
        if Sign.SEEN_AS_WRITTEN in signs and _DIFFERS[units.name] in signs:
            raise InputError(
                f"data.boxes: the boxes count in {units.name}, since {units.why}. This model has "
                "other units, and your own reward or metric gets each row as its file has it. Set "
                f"data.boxes to {units.name} if it expects answers in the model's units, or to "
                "as_written if it expects the file's."
            )
        return units
    if not signs.keys() & _DIFFERS.values():
        return None
    odd = next(signs[x] for x in (Sign.PAST_IMAGE, Sign.PAST_1000, Sign.BOX) if x in signs)
    raise _ask(
        f"the rows' text has boxes, such as {odd['first']}, and does not show what they count "
        "in. This model has units of its own"
    )


def _shown_by(signs: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Each of the units that these signs speak for, and why."""
    rows = Counter({sign: found["rows"] for sign, found in signs.items()})
    first = {sign: found["first"] for sign, found in signs.items()}
    shown = {}
    if rows[Sign.FRACTION]:
        shown["fractions"] = f"{first[Sign.FRACTION]} lies within 0 to 1"
    if rows[Sign.PAST_1000_IN_IMAGE]:
        shown["pixels"] = f"{first[Sign.PAST_1000_IN_IMAGE]} passes 1,000 and fits its image"
    elif not rows[Sign.PAST_IMAGE] and _fill(rows, Sign.SMALL, Sign.SMALL_RIGHT, Sign.SMALL_BOTTOM):
        shown["pixels"] = f"boxes like {first[Sign.SMALL_RIGHT]} reach their images' edges and stop"
    if rows[Sign.PAST_IMAGE] > _FEW * rows[Sign.SHORT_SIDE]:
        shown["thousandths"] = f"{first[Sign.PAST_IMAGE]} passes its image's edge but not 1,000"
    elif not rows[Sign.PAST_1000] and _fill(rows, Sign.LARGE, Sign.LARGE_RIGHT, Sign.LARGE_BOTTOM):
        shown["thousandths"] = f"boxes like {first[Sign.LARGE_RIGHT]} reach 1,000 and stop"
    return shown


def _fill(rows: Counter[str], roomy: Sign, right: Sign, bottom: Sign) -> bool:
    """Boxes that all keep to one corner would stay within either limit."""
    return bool(rows[roomy] >= _ENOUGH_ROWS and rows[right] and rows[bottom])


def _contradicts(signs: Mapping[str, Any], units: str) -> bool:
    """Whether some box is not in these units, or all may be in the model's already."""
    if units == "fractions":
        return Sign.WHOLE in signs
    may_be_models = Sign.PAST_MODEL not in signs
    if units == "thousandths":
        return Sign.PAST_1000 in signs or (may_be_models and Sign.NOT_IN_1000 in signs)
    is_shrunk = Sign.MUCH_RESIZED in signs and Sign.PAST_1000_IN_IMAGE in signs
    return Sign.PAST_IMAGE in signs or (may_be_models and is_shrunk)


def _refuse_unnamed(signs: dict[str, dict[str, Any]]) -> None:
    if Sign.UNNAMED_UNSORTED not in signs:
        return
    lists, boxes = (signs[sign]["rows"] for sign in (Sign.UNNAMED, Sign.UNNAMED_BOX))
    if boxes >= max(_ENOUGH_UNNAMED, 0.95 * lists):
        raise _ask(
            f"{boxes} rows have four numbers that look like a box, such as "
            f"{signs[Sign.UNNAMED_BOX]['first']}, and do not say whether they are one"
        )


def _ask(cause: str, lead: str = "Set") -> InputError:
    return InputError(
        f"data.boxes: {cause}. {lead} data.boxes to pixels (of the image's file), thousandths or "
        "fractions to convert them, or to as_written to leave them as they are."
    )
