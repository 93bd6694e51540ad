"""Years of simulated nights through the gate's real rules, with models of known accuracy.

A row has a difficulty, and a model a skill and its own luck on each row. So two models that are
equally good differ on about one row in ten. Skill rises over a year from 0.80 to 0.86, and varies
by night. One night in ten has bad labels. The held-out rows stay the same all year.
"""

from collections import Counter
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.promotion import HELD_OUT, Check, Decision, Needs
from vlmcore.evaluation.scores import Comparison, Marks
from vlmcore.store.champions import Change, Title

_YEARS, _NIGHTS, _LUCK, _MARGIN = 4, 365, 0.3, 0.02
_COUNTS = ("worse", "worse, promoted", "better", "better, promoted")
_RULES: tuple[Needs, ...] = ("better", "not_worse")


def nights(_folder: Path) -> dict[str, Any]:
    found = {}
    for rows in (200, 1000):
        for rule in _RULES:
            years = [_year(rule, rows, np.random.default_rng(seed)) for seed in range(_YEARS)]
            found[f"{rule}, {rows} rows"] = {
                name: sum(own[name] for own, _ in years) for name in _COUNTS
            } | {
                "served accuracy": float(np.mean([served for _, served in years])),
                "promoted at the margin": _at_the_margin(rule, rows),
            }
    return found


def _at_the_margin(rule: Needs, rows: int) -> int:
    """The hardest case, on each of a year's nights: worse by just 0.02, and on new rows."""
    random, promoted = np.random.default_rng(0), 0
    for _ in range(_NIGHTS):
        difficulty = random.normal(size=rows)
        pair = [_marks(accuracy, difficulty, random) for accuracy in (0.83, 0.83 - _MARGIN)]
        promoted += _check(pair[0], pair[1], rule).passed
    return promoted


def _marks(accuracy: float, difficulty: np.ndarray, random: np.random.Generator) -> Marks:
    skill = NormalDist(0, (1 + _LUCK**2) ** 0.5).inv_cdf(accuracy)
    is_right = skill + random.normal(0, _LUCK, len(difficulty)) > difficulty
    return Marks({}, "correct", Ratio.mean(is_right.tolist()))


def _year(rule: Needs, rows: int, random: np.random.Generator) -> tuple[Counter[str], float]:
    difficulty, counts, served = random.normal(size=rows), Counter[str](), []
    truth, marks, title = {}, {}, Title(name="nightly")
    for number in range(_NIGHTS + 1):
        harm = random.uniform(0.02, 0.1) * (random.random() < 0.1)
        truth[run := str(number)] = 0.8 + 0.06 * number / _NIGHTS + random.normal(0, 0.01) - harm
        marks[run] = _marks(truth[run], difficulty, random)
        checks = [
            _check(marks[own.run], marks[run], rule) for own in title.rivals(rule != "better")
        ]
        decision = Decision(reason="", checks=[check.model_dump() for check in checks])
        is_promoted = all(check.passed for check in checks)
        if champion := title.champion:
            gain = truth[run] - truth[champion.run]
            if abs(gain) >= _MARGIN:
                kind = "better" if gain > 0 else "worse"
                counts.update({kind: 1, f"{kind}, promoted": int(is_promoted)})
            served.append(truth[run if is_promoted else champion.run])
        if is_promoted:
            own = {"run": run, "model": run, "reason": "", "is_tie": decision.is_tie}
            title.history.append(Change.model_validate({"action": "promoted", **own}))
    return counts, float(np.mean(served))


def _check(rival: Marks, candidate: Marks, rule: Needs) -> Check:
    assert candidate.measure
    groups = np.arange(len(candidate.measure.by_row))
    scores = Comparison(["rival", "candidate"], [rival, candidate], groups).scores()
    return Check.of(scores, on=HELD_OUT, against="rival", needs=rule, tolerance=_MARGIN)
