"""Held-out pairs' margins and, where they can be scored, the model's own answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from vlmcore.data.examples import Examples
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import Evaluator
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.scores import Marks
from vlmcore.steps.preference.objective import DpoObjective
from vlmcore.store.tables import Value

_REPORTED = ("loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")
_COLLAPSE = 0.9  # of the probability that a chosen answer's token had


def _terms(objective: DpoObjective, rows: Examples, values: Sequence[Value]) -> dict[str, Tensor]:
    """Of the rows that have a pair."""
    pairs = [(row, own) for row, own in zip(rows, values, strict=True) if row["answer_ids"]]
    found = ([0, *own["log_probs"]] for _, own in pairs)
    return objective.stored_terms([row for row, _ in pairs], found) if pairs else {}


def _means(terms: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: terms[name].mean().item() for name in _REPORTED if terms}


@dataclass(frozen=True)
class PairEvaluator(Evaluator):
    """How often the chosen answer has the higher mean log-probability. A tie counts half.

    The margin will not do, since it also rises when both answers become less likely.
    """

    objective: DpoObjective

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        marks = _preferences(rows, values)
        return replace(marks, metrics=_means(_terms(self.objective, rows, values)) | marks.metrics)

    def mark_untrained(self, rows: Examples) -> Marks:
        reference = self.objective.reference
        return _preferences(rows, [reference[key] for key in rows.column("reference_key")])

    def objection(self, before: Marks, after: Marks) -> str | None:
        was, now = (math.exp(own.metrics["chosen_log_prob"]) for own in (before, after))
        if now >= _COLLAPSE * was:
            return None
        return (
            f"The chosen answers became less likely too, from {was:.3g} to {now:.3g} a token. "
            "Set evaluate.metric to score the model's own answers."
        )


def _preferences(rows: Examples, values: Sequence[Value]) -> Marks:
    lengths = np.array([[*map(len, row["answer_ids"])] for row in rows])
    chosen, rejected = (np.array([value["log_probs"] for value in values]) / lengths).T
    measure = Ratio.mean((1 + np.sign(chosen - rejected)) / 2)
    metrics = {"preference_accuracy": measure.value, "chosen_log_prob": float(chosen.mean())}
    return Marks(metrics, "preference_accuracy", measure)


@dataclass(frozen=True)
class AnswersEvaluator(AnswerEvaluator):
    """The metric of the model's own answers, with the pairs' margins beside it."""

    objective: DpoObjective = field(kw_only=True)

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        marks = super().mark(rows, values)
        return replace(marks, metrics=_means(_terms(self.objective, rows, values)) | marks.metrics)
