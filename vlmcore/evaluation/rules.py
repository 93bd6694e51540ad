"""The built-in metrics. Each gives an answer a score from 0 to 1, or None if it cannot be parsed.

One raises `RowError` for a reference that it cannot score any answer by.
"""

import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from vlmcore.data.values import quoted, to_flag
from vlmcore.errors import RowError
from vlmcore.evaluation.parsing import (
    as_in_vqa,
    box_in,
    boxed_in,
    has_words,
    letter_in,
    normal,
    number_in,
    options_in,
)

Rule = Callable[[str, Sequence[str], str], float | None]
"""Takes the answer, the references and the question."""

_TOLERANCE = 0.05


def exact(answer: str, references: Sequence[str], _question: str) -> float:
    return normal(answer) in map(normal, references)


def numeric(answer: str, references: Sequence[str], question: str) -> float:
    given = number_in(answer)
    is_close = any(_is_close(given, number_in(reference)) for reference in references)
    return is_close or exact(answer, references, question)


def boxed(answer: str, references: Sequence[str], question: str) -> float | None:
    if (given := boxed_in(answer)) is None:
        return None
    wanted = [boxed_in(reference) or reference for reference in references]
    is_equal = number_in(given) is not None and number_in(given) in map(number_in, wanted)
    return is_equal or exact(given, wanted, question)


def has_boxed(answer: str, _references: Sequence[str], _question: str) -> float:
    return boxed_in(answer) is not None


def contains(answer: str, references: Sequence[str], _question: str) -> float:
    return any(has_words(answer, reference) for reference in references)


def relaxed(answer: str, references: Sequence[str], _question: str) -> float:
    """ChartQA's (Masry et al., arXiv 2203.10244), in which even a final full stop counts."""

    def number(text: str) -> float | None:
        try:
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    return any(
        _is_close(number(answer), number(wanted) or None) or answer.lower() == wanted.lower()
        for wanted in references
    )


def anls(answer: str, references: Sequence[str], _question: str) -> float:
    """DocVQA's (Biten et al., arXiv 1905.13648)."""
    given, *wanted = (" ".join(text.lower().split()) for text in (answer, *references))
    best = max(_similarity(given, text) for text in wanted)
    return best if best >= 0.5 else 0.0


def vqa(answer: str, references: Sequence[str], _question: str) -> float:
    """Antol et al.'s (arXiv 1505.00468). One reference stands for ten that agree."""
    agrees = [as_in_vqa(answer) == as_in_vqa(reference) for reference in references]
    if len(agrees) == 1:
        return agrees[0]
    return round(fmean(min(1, (sum(agrees) - left_out) / 3) for left_out in agrees), 12)


def yes_no(answer: str, references: Sequence[str], _question: str) -> float | None:
    wanted = is_yes(references[0])
    return None if (given := says_yes(answer)) is None else given == wanted


def choice(answer: str, references: Sequence[str], question: str) -> float | None:
    options = options_in(question)
    wanted = [letter_in(reference, options) for reference in references]
    if not any(wanted):
        raise RowError(
            f"its answer {quoted(references[0])} is neither the letter nor the text of one of its "
            "question's options"
        )
    return None if (given := letter_in(answer, options)) is None else given in wanted


def iou(answer: str, references: Sequence[str], _question: str) -> float | None:
    if not (wanted := list(filter(None, map(box_in, references)))):
        raise RowError(
            f"its answer {quoted(references[0])} is not a box, as in [x1, y1, x2, y2]. A list of "
            "four numbers is read as one under data.boxes"
        )
    if (given := box_in(answer)) is None:
        return None
    return any(_overlap(given, box) >= 0.5 for box in wanted)


RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (
        exact,
        boxed,
        numeric,
        contains,
        relaxed,
        anls,
        vqa,
        yes_no,
        choice,
        iou,
        has_boxed,
    )
}


def says_yes(answer: str) -> bool | None:
    """As POPE reads it (Li et al., arXiv 2305.10355)."""
    first_sentence = re.split(r"[.!?]", answer, maxsplit=1)[0]
    return not re.search(r"\bnot?\b", first_sentence, re.IGNORECASE) if answer.strip() else None


def is_yes(reference: str) -> bool:
    flag = {"yes": True, "no": False}.get(re.split(r"\W", normal(reference))[0], to_flag(reference))
    if flag is None:
        raise RowError(f"its answer {quoted(reference)} is neither yes nor no")
    return flag


def _is_close(given: float | None, wanted: float | None) -> bool:
    if given is None or wanted is None:
        return False
    gap, allowed = abs(given - wanted), _TOLERANCE * abs(wanted)
    return gap <= allowed or math.isclose(gap, allowed)


def _similarity(one: str, other: str) -> float:
    """1 - the edit distance / the longer length. It is 0 where the lengths rule out a half."""
    short, long = sorted((one, other), key=len)
    if 2 * len(short) < len(long):
        return 0.0
    letters, places = np.array([*map(ord, long)]), np.arange(len(long) + 1)
    costs = places
    for row, letter in enumerate(short, 1):
        edited = np.minimum(costs[1:] + 1, costs[:-1] + (letters != ord(letter)))
        costs = np.minimum.accumulate(np.append(row, edited) - places) + places
    return 1 - int(costs[-1]) / max(1, len(long))


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    def area(box: Sequence[float]) -> float:
        return max(0, box[2] - box[0]) * max(0, box[3] - box[1])

    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    return shared and shared / (area(one) + area(other) - shared)
