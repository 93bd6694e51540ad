"""Marking generated answers against their references, by a built-in metric or the user's own."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from vlmcore.config.evaluation import Scoring
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.data.overlap import Overlap
from vlmcore.errors import InputError, RowError
from vlmcore.evaluation.evaluator import Evaluation, Evaluator, Trial
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.own_metric import OwnMetric
from vlmcore.evaluation.parsing import reply_in
from vlmcore.evaluation.rules import RULES, VERSION, best_match, is_yes, metric_for, says_yes
from vlmcore.evaluation.scores import Marks
from vlmcore.metrics import METRICS, OWN_METRIC
from vlmcore.store.tables import Value

MOST_CATEGORIES = 200
MOST_PARTS = 50
# The metrics under which an answer of the right content can fail by its form.
_STRICT = ("exact", "boxed", "numeric", "contains", "relaxed", "anls", "vqa", "yes_no", "choice")
_ANY_ANSWER = "This is an answer."
Parts = Mapping[str, tuple[float, int]]
"""For each part of an answer, how much of it is right, and of how much."""
_READ = ("file", "row", "question", "answer", "references", "record")


def references_of(row: Mapping[str, Any]) -> list[str]:
    """Every right answer of a prepared row."""
    return row.get("references") or [row["answer"]]


def metric_suiting(rows: Examples) -> str:
    """The one that the rows' references choose."""
    references = [references_of(row)[0] for row in _asked(rows)]
    has_images = "images" in rows.table.column_names and bool(rows[0]["images"])
    return metric_for(references, has_images)


class Grades(Protocol):
    """A judge's."""

    def __call__(self, row: Example, reply: str) -> float:
        """NaN if it gave none that can be read."""

    def check(self, rows: Examples) -> None: ...


@dataclass(frozen=True)
class AnswerEvaluator(Evaluator):
    """A value holds the `answer`, and whether it was `cut` at the token limit."""

    settings: Scoring
    own: OwnMetric | None = None  # the function that `settings` names
    match: str | None = field(default="exact", kw_only=True)  # for `accuracy`, if it names none
    suited: str | None = field(default=None, kw_only=True)  # to the references, if nothing is named
    grades: Grades | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return "accuracy" if self.match and not (self.own or self.settings.metric) else self.rule

    @property
    def rule(self) -> str:
        return OWN_METRIC if self.own else self.settings.metric or self.match or self.suited or ""

    @property
    def is_aside(self) -> bool:
        """Long answers can be right in many words, so a recipe's loss, if it has one, decides."""
        return self.rule == "rouge_l" and not self.settings.metric

    @property
    def rule_key(self) -> str:
        """Of a built-in metric, for whatever is stored of its scores or trained on them."""
        return f"{self.rule}, version {VERSION}"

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
        if self.grades:
            self.grades.check(rows)
        elif self.settings.judge:
            raise InputError("evaluate.judge: this recipe has no step in which a judge grades")
        elif self.has_answers:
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
        """Each answer's `score`."""
        return [score for score, _ in self._scored(rows, answers)]

    def replies(self, value: Value) -> list[str]:
        """What a judge is to grade: the value's answer, and any variants of it."""
        texts = (self.plain(text) for text in value.values() if isinstance(text, str))
        return [*filter(None, map(reply_in, texts))]

    def judge(
        self,
        trials: Mapping[str, Trial],
        names: Sequence[str | None] = (),
        doubts: Sequence[str] = (),
        overlap: Overlap | None = None,
        with_page: bool = True,
    ) -> Evaluation:
        """A row with an unreadable grade is left out for every model, and counted."""
        if not (grades := self.grades):
            return super().judge(trials, names, doubts, overlap, with_page)
        lacks = np.zeros(len(next(iter(trials.values())).rows), bool)
        for rows, values in trials.values():
            for n, (row, value) in enumerate(zip(_asked(rows), values, strict=True)):
                lacks[n] |= any(math.isnan(grades(row, reply)) for reply in self.replies(value))
        said = f"The judge gave no readable grade for {lacks.sum():,} of {len(lacks):,} rows."
        found, scores = Evaluation({}), {"verdict": f"{said} Nothing is scored.", "warnings": []}
        if not lacks.all():
            graded = {table: trial.select(~lacks) for table, trial in trials.items()}
            found = super().judge(
                graded, names, doubts, overlap and overlap.select(~lacks), with_page
            )
            assert found.scores
            warnings = found.scores["warnings"] + [f"{said} They are left out."] * any(lacks)
            scores = found.scores | {"warnings": warnings}
        metrics = found.metrics | {"ungraded_share": fmean(lacks)}
        return replace(found, metrics=metrics, scores=scores | {"ungraded": int(lacks.sum())})

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        answers, asked = [value["answer"] for value in values], _asked(rows)
        scores, parts = zip(*self._scored(rows, answers), strict=True)
        texts = [reply_in(self.plain(answer)) or "" for answer in answers]
        flaws = {
            "cut": np.array([bool(value.get("cut")) for value in values]),
            "unparsed": np.array([score is None for score in scores]),
        }
        measure = Ratio.mean([self._turned(score or 0) for score in scores])
        measure = Ratio(np.nan_to_num(measure.parts), 1.0 - np.isnan(measure.parts))  # ungraded
        metrics = {self.name: measure.value, "unparsed_share": fmean(flaws["unparsed"])}
        if all(value.get("cut") is not None for value in values):  # format 1 does not say
            metrics["cut_share"] = fmean(flaws["cut"])
        if self.name == "yes_no":
            metrics |= _of_yes(texts, asked)
        content = None
        if self.rule in _STRICT:
            content = Ratio.mean(list(map(self._content, scores, texts, asked)))
        return Marks(metrics, self.name, measure, flaws, parts=_commonest(parts), content=content)

    def expected(self, row: Example) -> str:
        return "\n".join(dict.fromkeys(references_of(row)))

    def sample(
        self, row: Example, values: Mapping[str, Value], scores: Mapping[str, float]
    ) -> dict[str, Any]:
        sample = {"question": row["question"], "reference": row["answer"]}
        sample["images"] = ", ".join(image["path"] or "embedded" for image in row["images"])
        for table, value in values.items():
            sample[table] = value["answer"]
            if (not self.own or self.own.is_share) and not self.is_aside:
                sample[f"{table}_is_right"] = self._turned(scores[table]) == 1
            sample[f"{table}_score"] = scores[table]
        return sample

    def score(self, row: Example, answer: str) -> float | None:
        """Higher is better, as a reward must be. None for an answer that cannot be parsed."""
        return self._with_parts(row, answer)[0]

    def _scored(self, rows: Examples, answers: Sequence[str]) -> list[tuple[float | None, Parts]]:
        found = []
        for row, answer in zip(_asked(rows), map(self.plain, answers), strict=True):
            try:
                found.append(self._with_parts(row, answer))
            except RowError as error:
                metric = self.settings.metric or self.rule
                raise InputError(f"{metric} cannot score {origin(row)}: {error}") from None
        return found

    def _with_parts(self, row: Example, answer: str) -> tuple[float | None, Parts]:
        if self.own:
            total, named = self.own(answer, json.loads(row["record"]))
            return total, {name: (value, 1) for name, value in named.items()}
        reply, parts = reply_in(answer), {}
        if self.grades:
            return self.grades(row, reply) if reply else None, {}
        if self.rule == "fields":
            right, given, wanted = best_match(reply or "", right_replies(row))
            parts = {name: (right[name], max(n, given[name])) for name, n in wanted.items() if name}
        score = RULES[self.rule](reply or "", right_replies(row), row["question"])
        return None if score is None or reply is None else self._turned(float(score)), parts

    def _turned(self, score: float) -> float:
        return 1 - score if METRICS[self.rule].best == "lowest" else score

    def _content(self, score: float | None, reply: str, row: Example) -> float:
        """By `correct`, with all that the metric itself allows, such as a number within 5%."""
        rules = ("correct", "numeric") if self.rule == "relaxed" else ("correct",)
        loose = (RULES[name](reply, right_replies(row), row["question"]) or 0 for name in rules)
        return 1.0 if score == 1 else max(score or 0, *loose)


def _asked(rows: Examples) -> list[Example]:
    """What a metric reads of each row, without its tokens and images."""
    names = [name for name in _READ if name in rows.table.column_names]
    return rows.table.select(names).take(rows.positions).to_pylist()


def right_replies(row: Example) -> list[str]:
    """Its references without their reasoning, as answers are compared with them."""
    return [reply_in(text) or text for text in references_of(row)]


def _commonest(parts: Sequence[Parts]) -> dict[str, Ratio]:
    """Each in the rows that have it. They keep their order."""
    counts = Counter(name for own in parts for name in own)
    kept = dict(counts.most_common(MOST_PARTS))
    return {
        name: Ratio(*np.array([own.get(name, (0, 0)) for own in parts], dtype=float).T)
        for name in counts
        if name in kept
    }


def _of_yes(replies: Sequence[str], asked: Sequence[Example]) -> dict[str, float]:
    references = [right_replies(row)[0] for row in asked]
    said = np.array([bool(says_yes(*pair)) for pair in zip(replies, references, strict=True)])
    wanted = np.array(list(map(is_yes, references)))
    hits, yeses, positives = (int(x.sum()) for x in (said & wanted, said, wanted))
    return {
        "precision": hits / max(1, yeses),
        "recall": hits / max(1, positives),
        "f1": 2 * hits / max(1, yeses + positives),
        "yes_share": yeses / len(said),
    }
