"""The student before and after, beside its teacher: their answers, and its divergence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from vlmcore.data.examples import Example, Examples
from vlmcore.errors import InputError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import BEFORE, Evaluation, Trial
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.promotion import Figures
from vlmcore.evaluation.scores import Marks
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.job import TableJob
from vlmcore.recipes.distill.config import Distill
from vlmcore.recipes.distill.objective import SUMS, row_sums, summarise
from vlmcore.recipes.distill.teacher import Distributions
from vlmcore.steps.evaluate import Candidate, EvalStep, Evaluate, without_validation
from vlmcore.steps.imitation.objective import SftPack
from vlmcore.steps.imitation.scores import Scores
from vlmcore.steps.server import ANSWER_SCHEMA
from vlmcore.store.tables import Table, Value

TEACHER = "teacher"


class Divergences(Scores):
    """`sft`'s scores, with each row's divergence from the teacher."""

    name = "distill_scores"
    version = 1
    schema = pa.schema([*((name, pa.float64()) for name in SUMS), *ANSWER_SCHEMA])

    def __init__(
        self, processing: TextProcessing, max_new_tokens: int | None, teacher: TableJob
    ) -> None:
        super().__init__(processing, max_new_tokens)
        assert isinstance(teacher.computation, Distributions)
        self.teacher, self._distributions = teacher.table, teacher.computation

    @property
    def settings(self) -> dict[str, Any]:
        own: dict[str, Any] = {"distill.teacher": self.teacher.entry.key}
        if "distill.temperature" not in self.teacher.entry.description:  # it serves any
            own["distill.temperature"] = self._distributions.temperature
        return super().settings | own

    def losses(self, model: Any, rows: list[Example], sft: SftPack) -> list[list[float]]:
        taught = [self.teacher[row["teacher_key"]] for row in rows]
        return row_sums(model, sft, taught, self._distributions).T.tolist()


@dataclass(frozen=True)
class DistillEvaluator(AnswerEvaluator):
    """The metric of the answers, or else the divergence from the teacher."""

    method: Distill = field(kw_only=True)
    generates: bool = field(kw_only=True)

    @property
    def has_answers(self) -> bool:
        return self.generates

    def check(self, rows: Examples) -> None:
        if self.generates:
            super().check(rows)

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        if "targets" not in values[0]:  # the teacher's own answers
            return super().mark(rows, values)
        sums = {x: np.array([own[x] for own in values]) for x in SUMS if x in values[0]}
        totals = {name: float(column.sum()) for name, column in sums.items()}
        if self.method.top_k:
            metrics, headline, parts = summarise(totals, self.method), "kl", sums["kl"]
        else:
            metrics = {"loss": totals["entropy"] / totals["targets"]}
            metrics["token_accuracy"] = totals["right"] / totals["targets"]
            headline, parts = "loss", sums["entropy"]
        if self.generates:
            marks = super().mark(rows, values)
            metrics |= marks.metrics
            if not self.is_aside:
                return replace(marks, metrics=metrics)
        return Marks(metrics, headline, Ratio(parts, sums["targets"]))

    def doubts(self, before: Marks, after: Marks) -> list[str]:
        doubt = (
            "Being nearer to the teacher need not mean better answers. To score those, give the "
            "held-out rows answers of their own, or set evaluate.metric to a function."
        )
        return [] if self.generates else [doubt]


@dataclass(kw_only=True)
class EvaluateWithTeacher(Evaluate):
    """The teacher's answers are made here, unless an earlier step has them."""

    teacher: Callable[[], Candidate | Table | None]

    def candidates(self) -> dict[str, Candidate]:
        found, teacher = super().candidates(), self.teacher()
        return {TEACHER: teacher} | found if isinstance(teacher, Candidate) else found

    def trials(self) -> dict[str, Trial]:
        if BEFORE not in (found := super().trials()):
            return found
        before, after = found[BEFORE], found[self.table]
        if isinstance(table := self.teacher(), Table):
            found[TEACHER] = Trial(after.rows, [table[x] for x in after.rows.column("prompt_key")])
        between = {TEACHER: found[TEACHER]} if TEACHER in found else {}
        return {BEFORE: before, **between, self.table: after}


@dataclass(kw_only=True)
class Audition(EvalStep):
    """Both models answer the held-out rows, before the teacher is paid for any other."""

    models: Callable[[], dict[str, Candidate]]  # the student and the teacher, if they can be scored
    evaluator: Callable[[], AnswerEvaluator]

    def candidates(self) -> dict[str, Candidate]:
        return self.models()

    def results(self) -> Evaluation | None:
        if not (trials := without_validation(self.trials())[0]):
            return None
        found = self.evaluator().judge(
            trials, [*trials], overlap=self.overlap(trials), with_page=False
        )
        scores, figures = found.scores or {}, Figures.of(found.scores or {})
        if figures.gain is not None and figures.gain <= 0:
            raise InputError(
                f"the teacher is no better than the student: {figures.metric} is "
                f"{figures.after:.3f} against {figures.before:.3f} on {figures.rows:,} held-out "
                "rows. Fine-tune it, choose another, or set distill.allow_weak_teacher: true."
            )
        return Evaluation({}, scores=scores)
