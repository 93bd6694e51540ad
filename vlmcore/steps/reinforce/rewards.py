"""A weighted list of rewards: what each gives an answer, in training and on held-out rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from vlmcore.config.evaluation import Scoring
from vlmcore.config.methods import Grpo
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.errors import RowError, RunError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.own_metric import OwnMetric
from vlmcore.evaluation.scores import Marks
from vlmcore.hashing import digest
from vlmcore.store.tables import Value

_READ = ("identity", "question", "answer", "references", "record")


@dataclass(frozen=True)
class Rewards:
    """Metrics whose weighted sum is an answer's reward."""

    section: str  # of the config
    parts: dict[str, AnswerEvaluator]  # by name
    weights: Sequence[float]
    plain: Callable[[str], str] = str  # an answer as it is scored

    @classmethod
    def of(cls, method: Grpo, section: str, functions: Mapping[str, OwnMetric]) -> Self:
        parts = {
            name: AnswerEvaluator(Scoring(metric=metric), functions.get(f"{section}.reward.{name}"))
            for name, metric in zip(method.reward_names, method.reward, strict=True)
        }
        return cls(section, parts, method.weights)

    @property
    def settings(self) -> dict[str, Any]:
        code = {name: x.own.key if x.own else x.rule_key for name, x in self.parts.items()}
        own = {"reward": [*map(list, code.items())], "reward_weights": list(self.weights)}
        return {f"{self.section}.{name}": value for name, value in own.items()}

    def check(self, rows: Examples) -> None:
        for part in self.parts.values():
            part.check(rows)

    def score(self, row: Example, answers: Sequence[str]) -> list[list[float]]:
        """[answers, rewards]. One that a built-in metric cannot parse gets 0."""
        found: dict[str, list[float]] = {answer: [] for answer in answers}
        for name, part in self.parts.items():
            try:
                for answer, own in found.items():
                    own.append(part.score(row, self.plain(answer)) or 0.0)
            except RowError as error:
                raise RunError(
                    f"{origin(row)}: {self.section}.reward: {name} failed: {error}"
                ) from None
        return [found[answer] for answer in answers]

    def totals(self, scores: np.ndarray) -> np.ndarray:
        """[..., rewards] -> [...]. Equal scores give equal bits, as a matrix product might not."""
        return (scores * np.array(self.weights)).sum(-1)

    def figures(self, scores: np.ndarray) -> dict[str, float]:
        """From [answers, rewards]."""
        each = zip(self.parts, scores.mean(0).tolist(), strict=True)
        return {"reward": float(self.totals(scores).mean())} | {f"reward/{n}": x for n, x in each}


def as_rewarded(rows: Examples, new_tokens: int, max_length: int) -> Examples:
    """With all that a reward reads in each row's identity, and its longest answer in its tokens."""
    read = rows.table.select(_READ).take(rows.positions).to_batches(4096)
    identities = [digest(row) for batch in read for row in batch.to_pylist()]
    tokens = np.minimum(rows.column("tokens").astype(np.int64) + new_tokens, max_length)
    return rows.with_columns(identity=identities, tokens=tokens.tolist())


@dataclass(frozen=True)
class RewardEvaluator(AnswerEvaluator):
    """The verdict's metric, with each reward beside it."""

    rewards: Rewards = field(kw_only=True)

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        marks, pairs = super().mark(rows, values), zip(rows, values, strict=True)
        scores = np.array([self.rewards.score(row, [own["answer"]])[0] for row, own in pairs])
        return replace(marks, metrics=marks.metrics | self.rewards.figures(scores))
