"""Held-out metrics, and what was said of each image before and after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlmcore.data.examples import Example, Examples
from vlmcore.evaluation.evaluator import Evaluator
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.page import Runs
from vlmcore.evaluation.scores import Marks
from vlmcore.recipes.chair_dpo.chair import Verdict
from vlmcore.recipes.chair_dpo.objective import ChairObjective, held_out_metrics
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary
from vlmcore.store.tables import Value

_SAYS_LESS = 0.9  # of the recall or the length before


@dataclass(frozen=True)
class ChairEvaluator(Evaluator):
    """The share of mentions that are of absent objects."""

    objective: ChairObjective
    vocabulary: Vocabulary

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        metrics = held_out_metrics(self.objective.held_out_totals(list(rows), values))
        verdicts = map(Verdict.of, map(self._named, values), rows.column("objects"))
        counts = np.array([(verdict.hallucinated, verdict.mentions) for verdict in verdicts])
        return Marks(metrics, "chair_i", Ratio(*counts.T))

    def objection(self, before: Marks, after: Marks) -> str | None:
        was, now = before.metrics, after.metrics
        if all(now[name] >= _SAYS_LESS * was[name] for name in ("recall", "answer_words")):
            return None
        return (
            f"The model says less: recall went from {was['recall']:.3f} to {now['recall']:.3f}, "
            f"and an answer's words from {was['answer_words']:.0f} to {now['answer_words']:.0f}. "
            "chair_dpo.recall_weight rewards naming what is there."
        )

    @property
    def has_answers(self) -> bool:
        return True

    def sample(
        self, row: Example, values: Mapping[str, Value], scores: Mapping[str, float]
    ) -> dict[str, Any]:
        sample = {"question": row["question"], "target": row["target"]}
        sample["objects"] = self.expected(row)
        for when, trial in values.items():
            absent = sorted(set(self._named(trial)) - set(row["objects"]))
            sample |= {when: trial["answer"], f"{when}_hallucinated": ", ".join(absent)}
        return sample

    def expected(self, row: Example) -> str:
        return ", ".join(row["objects"])

    def said(self, row: Example, value: Value) -> Runs:
        runs, done, text = [], 0, value["answer"]
        for start, end, name in self.vocabulary.mentions(text):
            tag = "u" if name in row["objects"] else "mark"
            runs += [(text[done:start], ""), (text[start:end], tag)]
            done = end
        return [*runs, (text[done:], "")]

    @property
    def legend(self) -> str:
        return (
            "Marked words name an object that the image's list lacks, and underlined words one "
            f"that it has. Vocabulary: {self.vocabulary.name}."
        )

    def _named(self, trial: Value) -> list[str]:
        return [mention.name for mention in self.vocabulary.mentions(trial["answer"])]
