"""From models' stored values on held-out rows to metrics, a verdict and sample answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from vlmcore.data.examples import Example, Examples, origin
from vlmcore.data.overlap import Overlap
from vlmcore.evaluation import page
from vlmcore.evaluation.intervals import numbered
from vlmcore.evaluation.scores import Comparison, Marks, Scores, changes
from vlmcore.evaluation.verdict import verdict
from vlmcore.precompute.job import TableJob
from vlmcore.store.tables import Value

BEFORE = "before"  # the table of the model that training started from
SAMPLES = 200  # rows in the table of sample answers
_WORSE_ROWS, _CHARACTERS = 20, 200


@dataclass(frozen=True)
class Evaluation:
    """What a finished step shows, on the run's page and in MLflow."""

    metrics: dict[str, float]
    samples: list[dict[str, Any]] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # plots and pages, by name
    keys: dict[str, str] = field(default_factory=dict)  # what it used, besides its tables
    scores: Scores | None = None
    worse_rows: list[dict[str, Any]] = field(default_factory=list)  # the last model's worst


class Trial(NamedTuple):
    """The rows as one model read them, and its value for each."""

    rows: Examples
    values: Sequence[Value]

    @classmethod
    def of(cls, job: TableJob) -> "Trial":
        return cls(job.examples, [job.table[key] for key in job.examples.column("key")])

    def select(self, chosen: np.ndarray) -> "Trial":
        return Trial(self.rows.select(chosen), list(compress(self.values, chosen)))


class Evaluator(ABC):
    """Marks one model's stored values. `judge` does so for each model, on the same rows."""

    @abstractmethod
    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks: ...

    def check(self, rows: Examples) -> None:  # noqa: B027
        """Raise `InputError` for prepared rows that could not be marked."""

    def mark_untrained(self, rows: Examples) -> Marks | None:
        """The starting model's marks, for a recipe that knows them without a table."""
        return None

    @property
    def is_over_the_start(self) -> bool:
        """Whether a score is a margin over the starting model, which others' cannot be set by."""
        return False

    def objection(self, before: Marks, after: Marks) -> str | None:
        """Why a better headline is no gain. The outcome is then `form`."""
        return None

    def doubts(self, before: Marks, after: Marks) -> list[str]:
        """What a gain does not show."""
        return []

    def source_of_gain(self, scores: Scores) -> str | None:
        """A sentence for the verdict, on where a gain comes from."""
        return None

    def faults(self, after: Marks) -> list[str]:
        """What went wrong in training, whether or not there is a gain."""
        return []

    @property
    def by(self) -> str | None:
        """The column that the scores are broken down by."""
        return None

    @property
    def has_answers(self) -> bool:
        """Whether there is something for a person to read. The next four then say what."""
        return False

    def sample(
        self, row: Example, values: Mapping[str, Value], scores: Mapping[str, float]
    ) -> dict[str, Any]:
        """A row's columns in the samples. Each model's value and score go by its table's name."""
        return {}

    def expected(self, row: Example) -> str:
        return ""

    def said(self, row: Example, value: Value) -> page.Runs:
        return [(value["answer"], "")]

    @property
    def legend(self) -> str:
        return ""

    def judge(
        self,
        trials: Mapping[str, Trial],
        names: Sequence[str | None] = (),
        doubts: Sequence[str] = (),
        overlap: Overlap | None = None,
        with_page: bool = True,
    ) -> Evaluation:
        """The trials hold the same rows in the same order, and the first is the baseline.

        Without the models' `names`, they are those before and after a training, with any others
        between them. Rows that were trained on are left out. If all were, the metrics describe
        them, and the scores count none.
        """
        overlap = overlap or Overlap.of([*trials.values()][-1].rows)
        left_out, counted = int(overlap.is_trained.sum()), ~overlap.is_trained
        if left_out and counted.any():
            trials = {table: trial.select(counted) for table, trial in trials.items()}
            overlap = overlap.select(counted)
        marks = {table: self.mark(*trial) for table, trial in trials.items()}
        *earlier, last = marks
        metrics: dict[str, float] = {}
        for table, own in marks.items():
            suffix = "" if table == last else f"_{BEFORE}" if table == earlier[0] else f"/{table}"
            metrics |= {name + suffix: value for name, value in own.metrics.items()}
        scores = self._scores(trials[last].rows, list(marks.values()), names, overlap, earlier[1:])
        if "models" in scores:
            scores |= {"rows": int(counted.sum()), "left_out": left_out}
            if any(found["outcome"] == "better" for found in scores["differences"][-1:]):
                scores["warnings"] += doubts
                if source := self.source_of_gain(scores):
                    scores["source_of_gain"] = source
            scores["verdict"] = verdict(scores, is_training=not names)
        worse = self._worse_rows(trials, marks) if earlier and "models" in scores else []
        if not (self.has_answers and with_page):
            return Evaluation(metrics, scores=scores, worse_rows=worse)
        samples, shown = self._answers(trials, marks, scores)
        return Evaluation(
            metrics, samples, {"answers.html": shown}, scores=scores, worse_rows=worse
        )

    def _worse_rows(
        self, trials: Mapping[str, Trial], marks: Mapping[str, Marks]
    ) -> list[dict[str, Any]]:
        first, *_, last = trials
        ends = {"before": first, "now": last}
        change, found = changes(*(marks[table] for table in ends.values())), []
        for index in np.argsort(change, kind="stable")[: min(_WORSE_ROWS, (change < 0).sum())]:
            row = trials[last].rows[index]
            shown = {"row": origin(row)}
            if self.has_answers:
                shown |= {"question": row["question"], "reference": self.expected(row)}
                shown |= {when: trials[x].values[index]["answer"] for when, x in ends.items()}
            else:
                shown["change"] = f"{change[index]:+.3g}"
            found.append({name: _shortened(text) for name, text in shown.items()})
        return found

    def _scores(
        self,
        rows: Examples,
        marks: list[Marks],
        names: Sequence[str | None],
        overlap: Overlap,
        between: Sequence[str],
    ) -> Scores:
        if marks[-1].measure is None:
            why = f"The held-out rows give no {marks[-1].headline}"
            return {"verdict": f"{why}, so this run cannot say whether it helped.", "warnings": []}
        if not names and (untrained := self.mark_untrained(rows)):
            marks = [untrained, *marks]
        labels = names or (BEFORE, *between, "after")[-len(marks) :]
        groups = overlap.groups * ~overlap.is_trained  # as one group, they show no change
        comparison = Comparison(labels, marks, numbered(groups.tolist()))
        scores = comparison.scores(overlap.shares_image)
        if self.by:
            categories = comparison.categories(rows.column("category").tolist())
            scores |= {"by": self.by, "categories": categories}
        warnings = self.faults(marks[-1])
        for other, difference in zip(marks[1:], scores["differences"], strict=True):
            if difference["outcome"] == "better" and (names or other is marks[-1]):
                if objection := self.objection(marks[0], other):
                    difference |= {"outcome": "form", "objection": objection}
                else:
                    warnings += self.doubts(marks[0], other)
        return scores | {"warnings": list(dict.fromkeys(warnings))}

    def _answers(
        self, trials: Mapping[str, Trial], marks: Mapping[str, Marks], scores: Scores
    ) -> tuple[list[dict[str, Any]], bytes]:
        rows = [*trials.values()][-1].rows
        order = in_the_files_order(rows)
        measures = {table: own.measure for table, own in marks.items() if own.measure}
        measures |= [*marks.values()][-1].variants

        def sample(index: int) -> dict[str, Any]:
            values = {table: trial.values[index] for table, trial in trials.items()}
            own = {name: measure.by_row[index].item() for name, measure in measures.items()}
            return {"row": origin(row := rows[index]), **self.sample(row, values, own)}

        def shown(index: int) -> page.Shown:
            row = rows[index]
            said = [self.said(row, trial.values[index]) for trial in trials.values()]
            return page.Shown.of(row, index, self.expected(row), said, [*marks.values()])

        sections = [
            page.PageSection(title, total, list(map(shown, indexes)))
            for title, (total, indexes) in page.rows_by_section([*marks.values()], order).items()
        ]
        samples = list(map(sample, order[:SAMPLES].tolist()))
        return samples, page.render(scores, sections, self.legend)


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"


def in_the_files_order(rows: Examples) -> np.ndarray:
    """Their indexes. Rows that the first release prepared do not say which source they are from."""
    sources = [rows.column("source")] if "source" in rows.table.column_names else []
    return np.lexsort((rows.column("row"), rows.column("file"), *sources))
