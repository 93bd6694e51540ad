"""The metrics of the held-out rows' losses and answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vlmcore.data.examples import Examples
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.scores import Marks
from vlmcore.recipes.sft.config import Sft
from vlmcore.steps.imitation.objective import summarise
from vlmcore.store.tables import Value


@dataclass(frozen=True)
class SftEvaluator(AnswerEvaluator):
    """The metric of the answers, or else the loss."""

    method: Sft = field(kw_only=True)

    @property
    def has_answers(self) -> bool:
        return self.method.generate

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        entropy, targets = (np.array([v[name] for v in values]) for name in ("entropy", "targets"))
        totals = {name: sum(v[name] for v in values) for name in ("entropy", "right", "targets")}
        totals["mean_entropy"] = float((entropy / targets).sum())
        metrics = summarise(totals, len(values), self.method.loss_average)
        if self.method.generate:
            marks = super().mark(rows, values)
            metrics |= marks.metrics
            if not self.is_aside:
                return replace(marks, metrics=metrics)
        by_row = self.method.loss_average == "row"
        loss = Ratio.mean(entropy / targets) if by_row else Ratio(entropy, targets)
        return Marks(metrics, "loss", loss)

    def doubts(self, before: Marks, after: Marks) -> list[str]:
        doubt = "A lower loss need not mean better answers. Set sft.generate: true to score those."
        return [] if self.method.generate else [doubt]
