"""Held-out pairs' margins and, where a metric or a reward is set, the model's own answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from vlmcore.data.examples import Examples
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import Evaluator
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.scores import Marks
from vlmcore.recipes.dpo.objective import DpoObjective
from vlmcore.store.tables import Value

_REPORTED = ("loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")


def _terms(objective: DpoObjective, rows: Examples, values: Sequence[Value]) -> dict[str, Tensor]:
    """Of the rows that have a pair."""
    pairs = [(row, own) for row, own in zip(rows, values, strict=True) if row["answer_ids"]]
    found = ([0, *own["log_probs"]] for _, own in pairs)
    return objective.stored_terms([row for row, _ in pairs], found) if pairs else {}


def _means(terms: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: terms[name].mean().item() for name in _REPORTED if terms}


@dataclass(frozen=True)
class PairEvaluator(Evaluator):
    objective: DpoObjective

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        terms = _terms(self.objective, rows, values)
        return Marks(
            _means(terms), "reward_accuracy", Ratio.mean(terms["reward_accuracy"].tolist())
        )

    def mark_untrained(self, rows: Examples) -> Marks:
        """Its margins are all 0, and a tie counts half."""
        return Marks({}, "reward_accuracy", Ratio.mean(np.full(len(rows), 0.5).tolist()))

    def doubts(self, before: Marks, after: Marks) -> list[str]:
        if after.metrics["reward_chosen"] >= 0:
            return []
        return [
            "The chosen answers became less likely too, only less so than the rejected. Set "
            "evaluate.metric to score the model's own answers. dpo.sft_weight holds them up."
        ]


@dataclass(frozen=True)
class AnswersEvaluator(AnswerEvaluator):
    objective: DpoObjective | None = None  # not yet known while the rows are checked

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        assert self.objective
        marks = super().mark(rows, values)
        return replace(marks, metrics=_means(_terms(self.objective, rows, values)) | marks.metrics)
