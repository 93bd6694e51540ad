"""Figures of rows, and their 95% intervals by a sign-flip test over groups of rows.

Let group g have the total d_g over w_g rows. If the true figure is x, each d_g - x w_g is as likely
to have either sign. Flipping those of a set S does not lower their sum exactly where x is at least
S's own figure, sum d_g / sum w_g. So the x that the test accepts lie between the 2.5% and 97.5%
points of the figures of all sets of groups, and one pass gives both the test and its interval.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

_EXACT_GROUPS = 13  # up to so many, every set is tried. Beyond, as many sets are drawn.
_TAIL = 0.025
_GROUPS_AT_ONCE = 256
_DIGITS = 12  # so that changes which cancel give 0


class Measure(ABC):
    """One model's figure, as a function of totals over rows."""

    @property
    @abstractmethod
    def terms(self) -> np.ndarray:
        """[rows, n]: what is totalled."""

    @abstractmethod
    def figure(self, totals: np.ndarray) -> np.ndarray:
        """From [..., n]. NaN where those rows give none."""

    @abstractmethod
    def minus(self, first: Self) -> "Measure":
        """The paired difference from another model's figure on the same rows."""

    @abstractmethod
    def select(self, rows: np.ndarray) -> Self: ...

    @property
    @abstractmethod
    def by_row(self) -> np.ndarray:
        """Each row's own number, which is better in the same direction as the figure."""

    @cached_property
    def value(self) -> float:
        """0 if the rows give none."""
        return float(np.nan_to_num(self.figure(self.terms.sum(0))))

    @property
    def bounds(self) -> tuple[float, float]:
        """The ends of an interval that the rows are too few to narrow."""
        return 0.0, 1.0


@dataclass(frozen=True)
class Ratio(Measure):
    """A ratio of totals. A row whose whole is 0 does not count."""

    parts: np.ndarray
    wholes: np.ndarray

    @classmethod
    def mean(cls, values: Sequence[float]) -> Self:
        return cls(np.array(values, dtype=float), np.ones(len(values)))

    @property
    def terms(self) -> np.ndarray:
        return np.stack([self.parts, self.wholes], 1).astype(float)

    def figure(self, totals: np.ndarray) -> np.ndarray:
        return _divided(totals[..., 0], totals[..., 1])

    def minus(self, first: Self) -> "Ratio":
        """Parts are taken against the pooled ratio, so swapping a row's models flips its sign."""
        (part, whole), (first_part, first_whole) = self.terms.T, first.terms.T
        total, first_total = whole.sum(), first_whole.sum()
        if not (total and first_total):
            return Ratio(part - first_part, whole + first_whole)
        pooled = (part.sum() + first_part.sum()) / (total + first_total)
        wholes = (whole * first_total + first_whole * total) / (total + first_total)
        return Ratio(part - first_part - pooled * (whole - first_whole), wholes)

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(self.parts[rows], self.wholes[rows])

    @cached_property
    def by_row(self) -> np.ndarray:
        return self.parts / np.where(self.wholes, self.wholes, 1)

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.by_row.min(initial=0)), float(self.by_row.max(initial=1))


@dataclass(frozen=True)
class Auc(Measure):
    """The chance that a positive row outscores a negative one. Ties count half.

    It is the mean, in either class, of a row's placement: the share of the other class that it is
    rightly ordered with. A set of rows moves it by as much as it moves those two means.
    """

    scores: np.ndarray
    positive: np.ndarray
    baseline: "Auc | None" = None  # whose placements are taken off

    @cached_property
    def terms(self) -> np.ndarray:
        own = self._placements - (self.baseline._placements if self.baseline else 0)
        return np.stack(
            [own * self.positive, self.positive, own * ~self.positive, ~self.positive], 1
        )

    def figure(self, totals: np.ndarray) -> np.ndarray:
        means = _divided(totals[..., ::2], totals[..., 1::2]).sum(-1)
        return means - _divided(*self.terms.sum(0)[:2])

    def minus(self, first: Self) -> "Auc":
        return Auc(self.scores, self.positive, first)

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(self.scores[rows], self.positive[rows])

    @cached_property
    def by_row(self) -> np.ndarray:
        return np.where(self.positive, self.scores, -self.scores)

    @cached_property
    def _placements(self) -> np.ndarray:
        def share_below(others: np.ndarray) -> np.ndarray:
            place = np.sort(others).searchsorted
            return (place(self.scores) + place(self.scores, "right")) / max(1, 2 * len(others))

        negatives, positives = self.scores[~self.positive], self.scores[self.positive]
        return np.where(self.positive, share_below(negatives), 1 - share_below(positives))


class Estimate(NamedTuple):
    """A figure and its 95% interval, whose ends are infinite if the groups are too few."""

    score: float
    low: float
    high: float


def numbered(groups: Sequence[Hashable]) -> np.ndarray:
    """Each row's group as a number, in the order in which they first occur."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups], dtype=int)


def estimates(measures: Sequence[Measure], groups: np.ndarray) -> list[Estimate]:
    """`groups` numbers each row's group from 0."""
    terms = [measure.terms for measure in measures]
    by_group = np.stack([np.bincount(groups, column) for own in terms for column in own.T], 1)
    ends = np.cumsum([own.shape[1] for own in terms])[:-1]
    found = []
    for measure, totals in zip(measures, np.split(_totals_of_sets(by_group), ends, 1), strict=True):
        figures = measure.figure(totals)
        # A set that gives no figure, as the empty one, speaks against no value.
        known = np.sort(figures[~np.isnan(figures)]).round(_DIGITS) + 0.0
        beyond = int(_TAIL * len(figures)) - (len(figures) - len(known))
        low, high = known[[beyond, -1 - beyond]] if beyond >= 0 else (-np.inf, np.inf)
        found.append(Estimate(round(measure.value, _DIGITS) + 0.0, float(low), float(high)))
    return found


def _totals_of_sets(by_group: np.ndarray) -> np.ndarray:
    """[sets, n] from [groups, n]. The first set is empty."""
    if (count := len(by_group)) <= _EXACT_GROUPS:
        return (np.arange(2**count)[:, None] >> np.arange(count) & 1) @ by_group
    random, sets = np.random.default_rng(0), 2**_EXACT_GROUPS
    totals = np.zeros((sets, by_group.shape[1]))
    for start in range(0, count, _GROUPS_AT_ONCE):
        own = by_group[start : start + _GROUPS_AT_ONCE]
        bits = np.unpackbits(np.frombuffer(random.bytes(sets * len(own) // 8), np.uint8))
        totals += bits.reshape(sets, len(own)).astype(float) @ own
    totals[0] = 0
    return totals


def _divided(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return parts / np.where(wholes, wholes, np.nan)
