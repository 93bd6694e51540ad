"""Marking generated answers against their references, by a built-in metric or the user's own."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from vlmcore.config.evaluation import Evaluation as Settings
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.errors import InputError, RowError
from vlmcore.evaluation.evaluator import Evaluator
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.own_metric import OwnMetric
from vlmcore.evaluation.parsing import boxed_in, has_words
from vlmcore.evaluation.rules import RULES, is_yes, says_yes
from vlmcore.evaluation.scores import Marks
from vlmcore.metrics import OWN_METRIC
from vlmcore.store.tables import Value

MOST_CATEGORIES = 200
_ANY_ANSWER = "This is an answer."
_READ = ("file", "row", "question", "answer", "references", "record")


def references_of(row: Mapping[str, Any]) -> list[str]:
    """Every right answer of a prepared row."""
    return row.get("references") or [row["answer"]]


@dataclass(frozen=True)
class AnswerEvaluator(Evaluator):
    """A value holds the `answer`, and whether it was `cut` at the token limit."""

    settings: Settings
    own: OwnMetric | None = None  # the function that `settings` names
    match: str = field(default="exact", kw_only=True)  # for `accuracy`, if it names no metric

    @property
    def name(self) -> str:
        return OWN_METRIC if self.own else self.settings.metric or "accuracy"

    @property
    def by(self) -> str | None:
        return self.settings.by

    @property
    def has_answers(self) -> bool:
        return True

    def plain(self, answer: str) -> str:
        """An answer as it is scored."""
        return answer

    def check(self, rows: Examples) -> None:
        """By scoring the references themselves."""
        tried = rows.select(slice(1)) if self.own else rows  # the user's may be slow
        # The user's need not take an empty answer, and the row may have none.
        stand_in = _ANY_ANSWER if self.own else ""
        self.scores(tried, [references_of(row)[0] or stand_in for row in _asked(tried)])
        values = set(rows.column("category")) if self.by else {""}
        if values == {None}:
            raise InputError(f"evaluate.by: no held-out row has a value for {self.by!r}")
        if len(values) > MOST_CATEGORIES:
            raise InputError(
                f"evaluate.by: {self.by!r} has {len(values):,} values, past the limit of "
                f"{MOST_CATEGORIES}"
            )

    def scores(self, rows: Examples, answers: Sequence[str]) -> list[float | None]:
        """None for an answer that cannot be parsed."""
        found = []
        for row, answer in zip(_asked(rows), map(self.plain, answers), strict=True):
            try:
                found.append(self.score(row, answer))
            except RowError as error:
                metric = self.settings.metric or self.match
                raise InputError(f"{metric} cannot score {origin(row)}: {error}") from None
        return found

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        answers = [value["answer"] for value in values]
        scores, asked = self.scores(rows, answers), _asked(rows)
        texts = [_conclusion(self.plain(answer)) for answer in answers]
        flaws = {
            "cut": np.array([bool(value.get("cut")) for value in values]),
            "unparsed": np.array([score is None for score in scores]),
            "wordy": np.array(list(map(_has_reference, texts, asked))),
        }
        measure = Ratio.mean([score or 0 for score in scores])
        metrics = {self.name: fmean(measure.parts), "unparsed_share": fmean(flaws["unparsed"])}
        if all(value.get("cut") is not None for value in values):  # format 1 does not say
            metrics["cut_share"] = fmean(flaws["cut"])
        if self.name == "yes_no":
            metrics |= _of_yes(texts, asked)
        return Marks(metrics, self.name, measure, flaws)

    def expected(self, row: Example) -> str:
        return "\n".join(dict.fromkeys(references_of(row)))

    def sample(
        self, row: Example, values: Mapping[str, Value], scores: Mapping[str, float]
    ) -> dict[str, Any]:
        sample = {"question": row["question"], "reference": row["answer"]}
        sample["images"] = ", ".join(image["path"] or "embedded" for image in row["images"])
        for table, value in values.items():
            sample[table] = value["answer"]
            if not self.own or self.own.is_share:
                sample[f"{table}_is_right"] = scores[table] == 1
            sample[f"{table}_score"] = scores[table]
        return sample

    def score(self, row: Example, answer: str) -> float | None:
        if self.own:
            return self.own(answer, json.loads(row["record"]))
        rule, references = RULES[self.settings.metric or self.match], references_of(row)
        score = rule(_conclusion(answer), list(map(_conclusion, references)), row["question"])
        return None if score is None else float(score)


def _asked(rows: Examples) -> list[Example]:
    """What a metric reads of each row, without its tokens and images."""
    names = [name for name in _READ if name in rows.table.column_names]
    return rows.table.select(names).take(rows.positions).to_pylist()


def _conclusion(text: str) -> str:
    return unicodedata.normalize("NFC", text.rpartition("</think>")[2].strip())


def _has_reference(answer: str, row: Example) -> bool:
    return any(has_words(answer, boxed_in(x) or _conclusion(x)) for x in references_of(row))


def _of_yes(answers: Sequence[str], asked: Sequence[Example]) -> dict[str, float]:
    said = np.array([bool(says_yes(answer)) for answer in answers])
    wanted = np.array([is_yes(_conclusion(references_of(row)[0])) for row in asked])
    hits, yeses, positives = (int(x.sum()) for x in (said & wanted, said, wanted))
    return {
        "precision": hits / max(1, yeses),
        "recall": hits / max(1, positives),
        "f1": 2 * hits / max(1, yeses + positives),
        "yes_share": yeses / len(said),
    }
