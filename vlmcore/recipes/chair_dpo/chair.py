"""CHAIR (Rohrbach et al., arXiv 1809.02156): how many of the objects named are not there."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary

_COUNTS = ("mentions", "hallucinated", "classes", "recalled")
TOTALS = (*_COUNTS, "chair_i", "recall", "hallucinates", "words", "answers")


@dataclass(frozen=True)
class Verdict:
    """One answer against its image."""

    mentions: int
    hallucinated: int
    classes: int
    recalled: int

    @classmethod
    def of(cls, mentioned: Sequence[str], present: Collection[str]) -> Self:
        """Both hold class names. Repeats count in `mentioned` alone."""
        classes = set(present)
        absent = sum(name not in classes for name in mentioned)
        return cls(len(mentioned), absent, len(classes), len(classes.intersection(mentioned)))

    @property
    def chair_i(self) -> float:
        return _ratio(self.hallucinated, self.mentions)

    @property
    def recall(self) -> float:
        return _ratio(self.recalled, self.classes)

    def score(self, chair_weight: float, recall_weight: float) -> float:
        """Lower is better. It is rounded, so that equal fractions tie."""
        return round(chair_weight * self.chair_i - recall_weight * self.recall, 12)


def tally(
    vocabulary: Vocabulary, answers: Iterable[tuple[str, Collection[str]]]
) -> dict[str, float]:
    """The `TOTALS` of answers, each with its image's classes. They add up over ranks."""
    totals = dict.fromkeys(TOTALS, 0.0)
    for text, present in answers:
        verdict = Verdict.of([mention.name for mention in vocabulary.mentions(text)], present)
        own = vars(verdict) | {"chair_i": verdict.chair_i, "recall": verdict.recall}
        own |= {"hallucinates": verdict.hallucinated > 0, "words": len(text.split()), "answers": 1}
        for name in TOTALS:
            totals[name] += own[name]
    return totals


def summarise(totals: Mapping[str, float]) -> dict[str, float]:
    """`chair_i` and `recall` are ratios of totals, and the two `_mean`s are means by answer."""
    ratios = {
        "chair_s": ("hallucinates", "answers"),
        "chair_i": ("hallucinated", "mentions"),
        "recall": ("recalled", "classes"),
        "chair_i_mean": ("chair_i", "answers"),
        "recall_mean": ("recall", "answers"),
        "answer_words": ("words", "answers"),
    }
    return {name: _ratio(totals[part], totals[whole]) for name, (part, whole) in ratios.items()}


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
