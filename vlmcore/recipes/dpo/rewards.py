"""Scoring sampled answers by a reward, and making a pair of the best and the worst."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from vlmcore.data.examples import Example, Examples
from vlmcore.errors import RowError
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.hashing import digest
from vlmcore.precompute.computation import RowByRow
from vlmcore.steps.preference.rows import NUMBERS
from vlmcore.store.tables import Table, Value


class AnswerRewards(RowByRow):
    """Each answer's. One that a built-in metric cannot parse gets 0."""

    name = "dpo_rewards"
    version = 1
    schema = pa.schema([("rewards", NUMBERS)])

    def __init__(self, reward: AnswerEvaluator) -> None:
        self.reward = reward

    @property
    def settings(self) -> dict[str, Any]:
        own = self.reward.own
        return {"dpo.reward": f"{own.key}:{own.name}" if own else self.reward.rule_key}

    def keyed(self, rows: Examples) -> Examples:
        names = ("record",) if self.reward.own else ("question", "answer", "references")
        read = rows.table.select(["answers", *names]).take(rows.positions).to_pylist()
        return rows.with_columns(key=list(map(digest, read)))

    def each(self, examples: Iterable[Example]) -> Iterator[Value | RowError]:
        for row in examples:
            try:
                scores = {x: self.reward.score(row, x) or 0 for x in dict.fromkeys(row["answers"])}
            except RowError as error:
                yield RowError(f"dpo.reward failed: {error}")
            else:
                yield {"rewards": [scores[answer] for answer in row["answers"]]}


def best_and_worst(rows: Examples, rewards: Table) -> Examples:
    """The first best and the first worst. Only their order is in the `score`, and so in a key."""
    columns: dict[str, list[Any]] = {"answers": [], "answer_ids": [], "rewards": [], "score": []}
    for key, texts, ids in zip(*map(rows.column, ("key", "answers", "answer_ids")), strict=True):
        found = np.array(rewards[key]["rewards"] if len(texts) else [])
        pair = [found.argmax(), found.argmin()] if len(texts) else []
        for name, own in zip(columns, (texts, ids, found), strict=False):
            columns[name].append([own[index] for index in pair])
        # Two answers may also be alike once they are cut to fit.
        columns["score"].append(pair and [0, int(not np.array_equal(*columns["answer_ids"][-1]))])
    return rows.with_columns({"rewards": NUMBERS, "score": NUMBERS}, **columns)
