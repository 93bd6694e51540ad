"""Models' scores on the same rows, with intervals. The keys are public."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vlmcore.evaluation.intervals import Estimate, Measure, estimates, numbered
from vlmcore.evaluation.parsing import normal
from vlmcore.metrics import METRICS

Scores = dict[str, Any]
_CAUTION = ("worse", "chance", "form", "better")
_WIDTHS_TO_SHOW = (1.96 + 0.84) / (2 * 1.96)  # a change of so many intervals shows 4 times in 5
_CHANGES_TO_SHOW = 8  # where so many groups change on average, 6 do 4 times in 5


@dataclass(frozen=True)
class Marks:
    """How one model did on the held-out rows."""

    metrics: dict[str, float]
    headline: str  # the metric that says whether training helped
    measure: Measure | None  # of the headline, unless these rows give none
    flaws: dict[str, np.ndarray] = field(default_factory=dict)  # which answers are `cut`, and so on
    variants: Mapping[str, Measure] = field(default_factory=dict)  # made to answer otherwise
    parts: Mapping[str, Measure] = field(default_factory=dict)  # of the headline, as JSON fields
    content: Measure | None = None  # under a strict metric, the same answers by `correct`

    @property
    def sign(self) -> int:
        return -1 if METRICS[self.headline].best == "lowest" else 1


@dataclass(frozen=True)
class Comparison:
    """Models on the same rows. Each is set against the first."""

    names: Sequence[str | None]
    marks: Sequence[Marks]
    groups: np.ndarray  # rows of one number are not independent

    def scores(self, shares_image: np.ndarray | None = None) -> Scores:
        """`shares_image` marks the rows of which training saw a picture."""
        marks, last = self.marks, self.marks[-1]
        found: Scores = {"metric": last.headline, "lower_is_better": last.sign < 0}
        found |= self.among(np.arange(len(self.groups)))
        if shares_image is not None and shares_image.any():
            found["shared_images"] = self._check_without(shares_image, found["differences"])
        for model, own in zip(found["models"], marks, strict=True):
            model["metrics"] = own.metrics
        if last.measure and last.variants:
            labels, measures = [self.names[-1], *last.variants], [*last.variants.values()]
            compared = _compared(labels, [last.measure, *measures], self.groups, last.sign)
            found["variants"] = compared["differences"]
        if names := [name for name in last.parts if all(name in own.parts for own in marks)]:
            found["parts"] = [{"name": name} | self._part(name) for name in names]
        return found

    def among(self, chosen: np.ndarray) -> Scores:
        """The headline on some of the rows. A gain that `content` lacks has the outcome `form`."""
        groups, marks = numbered(self.groups[chosen].tolist()), self.marks
        measures = [own.measure.select(chosen) for own in marks if own.measure]
        found = _compared(self.names, measures, groups, marks[0].sign)
        for model, own in zip(found["models"], marks, strict=True):
            flaws = (flaw for flaw in ("cut", "unparsed") if flaw in own.flaws)
            model |= {flaw: int(own.flaws[flaw][chosen].sum()) for flaw in flaws}
        contents = [own.content.select(chosen) for own in marks if own.content]
        if len(contents) == len(marks):
            found["content"] = content = _compared(self.names, contents, groups, 1)
            for strict, loose in zip(found["differences"], content["differences"], strict=True):
                if strict["outcome"] == "better" != loose["outcome"]:
                    strict["outcome"] = "form"
        return {"rows": len(chosen), "groups": int(groups.max()) + 1} | found

    def categories(self, values: Sequence[str | None]) -> list[Scores]:
        """The headline for each of the values that the rows have."""
        spelled = [value or "" for value in values]
        kinds = np.array([normal(unicodedata.normalize("NFKC", x)) for x in spelled], dtype=object)
        members = (np.flatnonzero(kinds == kind) for kind in sorted(set(kinds)))
        return [{"value": spelled[chosen[0]], **self.among(chosen)} for chosen in members]

    def _check_without(self, rows: np.ndarray, differences: list[Scores]) -> Scores:
        """The figures without these rows. Where they are less kind, `differences` follow them."""
        if rows.all():  # as one group, they show no change
            without = replace(self, groups=self.groups * 0).among(np.flatnonzero(rows))
        else:
            without = self.among(np.flatnonzero(~rows))
        for own, other in zip(differences, without["differences"], strict=True):
            if _CAUTION.index(other["outcome"]) < _CAUTION.index(own["outcome"]):
                own |= {name: other[name] for name in ("outcome", "detectable")}
                if other["outcome"] == "worse":
                    own |= {name: other[name] for name in ("score", "low", "high")}
                else:
                    own["low"] = min(own["low"], other["low"])
                    own["high"] = max(own["high"], other["high"])
        return {"rows": int(rows.sum()), "without": None if rows.all() else without}

    def _part(self, name: str) -> Scores:
        measures = [own.parts[name] for own in self.marks]
        return _compared(self.names, measures, self.groups, self.marks[0].sign)


def changes(first: Marks, other: Marks) -> np.ndarray:
    """How much better `other` did on each row."""
    assert first.measure and other.measure
    return first.sign * (other.measure.by_row - first.measure.by_row)


def outcome(low: float, high: float, sign: int) -> str:
    """What a difference's interval says. `sign` is -1 where lower is better."""
    return "chance" if low <= 0 <= high else "better" if sign * low > 0 else "worse"


def _compared(
    names: Sequence[str | None], measures: Sequence[Measure], groups: np.ndarray, sign: int
) -> Scores:
    first, *others = measures
    found = estimates([*measures, *(own.minus(first) for own in others)], groups)
    least, most = min(own.bounds[0] for own in measures), max(own.bounds[1] for own in measures)
    pairs = zip(names, found, strict=False)
    models = [{"model": name} | _bounded(own, least, most) for name, own in pairs]
    differences = []
    for name, own, change in zip(names[1:], others, found[len(measures) :], strict=True):
        changed = sign * (own.by_row - first.by_row)
        differences.append(
            {"model": name, "against": names[0], **_bounded(change, least - most, most - least)}
            | {"outcome": outcome(change.low, change.high, sign)}
            | {"detectable": _detectable(change, changed, int(groups.max()) + 1)}
            | {"rows_better": int((changed > 0).sum()), "rows_worse": int((changed < 0).sum())}
        )
    return {"models": models, "differences": differences}


def _bounded(found: Estimate, least: float, most: float) -> dict[str, float]:
    return {"score": found.score, "low": max(found.low, least), "high": min(found.high, most)}


def _detectable(change: Estimate, changed: np.ndarray, groups: int) -> float | None:
    """The least gain that such rows show 4 times in 5. None if they can show none."""
    if math.isinf(width := change.high - change.low):
        return None
    # Where rows are right or wrong and few changed, the interval is narrow for want of changes.
    is_counted = np.isin(changed, (-1, 0, 1)).all()
    return max(_WIDTHS_TO_SHOW * width, min(1.0, _CHANGES_TO_SHOW / groups) * bool(is_counted))
