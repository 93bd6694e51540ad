"""Scores in words: whether training helped."""

from vlmcore.evaluation.scores import Scores

_OUTCOMES = {
    "better": "A gain: {}.",
    "worse": "It got worse: {}.",
    "chance": "The change, {}, is within chance.",
    "form": "The change, {}, is no gain in content.",
}


def verdict(scores: Scores, is_training: bool) -> str:
    """About the last model: its figures, the outcome, and what the outcome rests on."""
    last, rows = scores["models"][-1], scores["rows"]
    metric = scores["metric"] + " (lower is better)" * scores["lower_is_better"]
    subject = f"{metric} on {_count(rows, 'held-out ' * is_training + 'row')}"
    if (groups := scores.get("groups", rows)) < rows:
        subject += f" in {_count(groups, 'group')}"
    if not scores["differences"]:
        return f"{subject}: {last['score']:.3f} ({_interval(last)})."
    difference = scores["differences"][-1]
    said = [f"{subject}: {_figures(scores, is_training)}."]
    said.append(_OUTCOMES[difference["outcome"]].format(_change(scores)))
    if difference["outcome"] == "chance":
        said.append(_reach(difference["detectable"]))
    if "content" in scores and difference["outcome"] in ("better", "form"):
        content = scores["content"]
        said.append(f"By correct: {_figures(content, is_training)}, {_change(content)}.")
    return " ".join(said)


def _figures(scores: Scores, is_training: bool) -> str:
    ends = scores["models"][0], scores["models"][-1]
    when = ("before", "after") if is_training else (f"for {model['model']}" for model in ends)
    return ", ".join(f"{m['score']:.3f} {w}" for m, w in zip(ends, when, strict=True))


def _change(scores: Scores) -> str:
    difference = scores["differences"][-1]
    return f"{difference['score']:+.3f} ({_interval(difference, '+')})"


def _reach(detectable: float | None) -> str:
    if detectable is None:
        return "These rows are too few to show a gain of any size."
    return f"These rows could have shown a gain of about {detectable:.2g} or more."


def _interval(found: Scores, sign: str = "") -> str:
    """An end that is not 0 never reads as 0."""
    ends = found["low"], found["high"]
    low, high = (f"{x:{sign}{'.1g' if 0 < abs(x) < 0.0005 else '.3f'}}" for x in ends)
    return f"95% interval {low} to {high}"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
