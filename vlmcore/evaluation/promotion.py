"""The gate's rules: from paired differences to whether a model takes the champion's place."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel

Needs = Literal["better", "not_worse", "no_loss_shown"]
_USUALLY_CHANGED = 0.05  # of a guard's rows, between two models that are equally good


class Figures(BaseModel):
    """Two models on the same rows. `gain` and its interval are signed so that more is better."""

    metric: str | None = None
    rows: int = 0
    left_out: int = 0
    before: float | None = None
    after: float | None = None
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    outcome: str | None = None

    @classmethod
    def of(cls, scores: dict[str, Any], **more: Any) -> Self:
        """Of the last model against the first."""
        if not scores.get("differences"):
            return cls(**more)
        found, models = scores["differences"][-1], scores["models"]
        more |= {name: scores.get(name, 0) for name in ("metric", "rows", "left_out")}
        more["outcome"] = found["outcome"].removeprefix("within ")  # formats 2 and 3
        if scores["rows"]:
            sign = -1 if scores["lower_is_better"] else 1
            low, high = sorted(sign * found[end] for end in ("low", "high"))
            more |= {"before": models[0]["score"], "after": models[-1]["score"]}
            more |= {"gain": sign * found["score"], "low": low, "high": high}
        return cls(**more)

    def said(self, against: str, on: str = "the held-out rows") -> str:
        return (
            f"On {on} ({self.rows:,}), {self.metric} is {self.after:.3f} against {self.before:.3f} "
            f"for {against}: a gain of {self.gain:+.3f} (95% interval {self.low:+.3f} to "
            f"{self.high:+.3f})."
        )


class Check(Figures):
    """One comparison that the candidate must pass."""

    on: str  # the rows, in words
    against: str
    needs: Needs
    tolerance: float
    objection: str | None = None

    @classmethod
    def of(cls, scores: dict[str, Any], **more: Any) -> Self:
        found = scores["differences"][-1] if scores.get("differences") else {}
        return super().of(scores, **more, objection=found.get("objection"))

    @property
    def passed(self) -> bool:
        if self.needs == "no_loss_shown":
            return self.outcome != "worse" and (self.gain or 0) >= -self.tolerance
        if self.low is None or self.objection:
            return False
        if self.needs == "better":
            return self.outcome == "better"
        return self.low >= -self.tolerance

    def __str__(self) -> str:
        if self.gain is None:
            why = "every one was trained on" if self.left_out else "they give no score"
            return f"It cannot be set against {self.against} on {self.on}, since {why}."
        said = self.said(self.against, self.on)
        if self.passed:
            return said
        if self.outcome == "worse":
            return f"It is worse than {self.against}. {said}"
        if self.objection or (self.outcome == "form" and self.needs == "better"):
            return f"Its gain is in form alone. {said} {self.objection or ''}".strip()
        if self.needs == "better":
            return f"It is not shown to be better than {self.against}. {said}"
        return f"A loss of {self.tolerance:g} is not ruled out. {said}"


class Decision(BaseModel):
    """What the gate made of a run. `promoted`, `champion` and `reason` are public."""

    promoted: bool = False
    champion: str | None = None  # afterwards
    reason: str
    held_back: bool = False  # and not the champion's own model
    checks: list[dict[str, Any]] = []
    worse_rows: list[dict[str, Any]] = []  # of the check that the reason is about

    @property
    def is_tie(self) -> bool:
        return any(x["outcome"] != "better" for x in self.checks if x["on"] == HELD_OUT)

    @property
    def shows_harm(self) -> bool:
        return any(x["outcome"] == "worse" and not x["passed"] for x in self.checks)


HELD_OUT = "the held-out rows"


def deciding(checks: Sequence[Check]) -> Check:
    """The one to give as the reason: a loss before a doubt, and else the first."""
    return min(checks, key=lambda check: (check.passed, check.passed or check.outcome != "worse"))


def fall_since(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """If the last model of `then`, which is the first of `now`, now scores clearly worse."""
    if not (then.get("rows") and now.get("rows") and then["metric"] == now["metric"]):
        return None
    before, after = then["models"][-1], now["models"][0]
    worse, better = (before, after) if now["lower_is_better"] else (after, before)
    if worse["high"] >= better["low"]:
        return None
    return f"by them its own {now['metric']} is {after['score']:.3f}, and was {before['score']:.3f}"


def rows_to_rule_out(tolerance: float) -> float:
    """With fewer, a model that has lost nothing mostly fails, since its interval is too wide."""
    return math.ceil(_USUALLY_CHANGED * (1.96 / tolerance) ** 2) if tolerance else math.inf
