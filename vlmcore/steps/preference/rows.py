"""From prepared rows to preferences: each step's stored values, joined on as columns.

Each function also gives the rows the `key` that the next table is addressed by. A row's `score`
has a number for each of its answers, and the first lowest is the chosen one.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from vlmcore.data.examples import Examples
from vlmcore.evaluation.evaluator import BEFORE
from vlmcore.hashing import digest
from vlmcore.store.tables import Table

NUMBERS = pa.list_(pa.float64())


def with_answers(rows: Examples, wanted: bool = True) -> Examples:
    return rows.where(bool(len(answers)) == wanted for answers in rows.column("answer_ids"))


def sampled(rows: Examples, samples: Table, max_length: int) -> Examples:
    """Rows without answers of their own get the stored ones, cut to fit."""
    texts, ids, cut = (list(rows.column(name)) for name in ("answers", "answer_ids", "cut"))
    keys, rooms = rows.column("prompt_key"), max_length - rows.column("prompt_length")
    for index in [index for index, own in enumerate(ids) if not len(own)]:
        value, depth = samples[keys[index]], samples.depth
        whole, texts[index] = value["answer_ids"][:depth], value["answers"][:depth]
        ids[index] = [np.array(answer[: rooms[index]], dtype=np.int32) for answer in whole]
        cut[index] |= max(map(len, whole)) > rooms[index]
    own = {"answers": list(map(list, texts)), "answer_ids": list(map(list, ids))}
    return rows.with_columns(**own, cut=list(map(bool, cut)))


def ties(rows: Examples) -> np.ndarray:
    return np.array([len(set(scores)) < 2 for scores in rows.column("score")], dtype=bool)


def answers_dropped(rows: Examples, which: Sequence[bool] | np.ndarray) -> Examples:
    ids = zip(rows.column("answer_ids"), which, strict=True)
    return rows.with_columns(answer_ids=[[] if drop else list(own) for own, drop in ids])


def by_answers(rows: Examples, targets: bool, more_tokens: int = 0) -> Examples:
    """Keyed for `reference`. `identity` and `tokens` cover the target only if it is read."""
    keys, identities, tokens = [], [], []
    names = ("prompt_key", "prompt_length", "answer_ids", "target_ids", "score")
    for prompt, length, answers, target, score in zip(*map(rows.column, names), strict=True):
        keys.append(digest([prompt, [answer.tolist() for answer in answers]]))
        read = target.tolist() if targets else []
        identities.append(digest([keys[-1], score.tolist(), read]))
        tokens.append(int(length) + sum(map(len, answers)) + len(read) + more_tokens)
    rows = rows.with_columns(key=keys, identity=identities, tokens=tokens)
    return rows.aliased(reference_key="key")


def by_replies(rows: Examples, table: str) -> Examples:
    """Keyed for `evaluate`, which reads the answers and the target."""
    if table == BEFORE:  # the starting model's margins are all 0
        rows = answers_dropped(rows, [True] * len(rows))
    replies = zip(*map(rows.column, ("prompt_key", "answer_ids", "target_ids")), strict=True)
    keys = [digest([key, [a.tolist() for a in answers], t.tolist()]) for key, answers, t in replies]
    return rows.with_columns(key=keys)
