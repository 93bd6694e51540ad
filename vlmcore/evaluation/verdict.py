"""Scores in words: whether training helped."""

from collections.abc import Iterator, Sequence

from vlmcore.evaluation.scores import Scores

_OUTCOMES = {
    "better": "A gain: {}.",
    "worse": "It got worse: {}.",
    "chance": "The change, {}, is within chance.",
    "form": "The change, {}, is no gain in content.",
}


def verdict(scores: Scores, is_training: bool) -> str:
    """About the last model: its figures, the outcome, and what the outcome rests on."""
    names = [model["model"] for model in scores["models"]]
    when = ["before", "after"] if is_training else [f"for {name}" for name in (names[0], names[-1])]
    rows: int = scores["rows"]
    left_out, row = scores.get("left_out", 0), "held-out " * is_training + "row"
    metric = scores["metric"] + " (lower is better)" * scores["lower_is_better"]
    if not rows:
        return (
            f"No row counts, since each {row} was trained on. On these {left_out:,}, {metric} is "
            f"{_figures(scores, when)}, which says nothing of other rows."
        )
    subject = f"{metric} on {_count(rows, row)}"
    if (groups := scores.get("groups", rows)) < rows:
        subject += f" in {_count(groups, 'group')}"
    if scores["differences"]:
        said = [f"{subject}: {_figures(scores, when)}.", *_outcome(scores, when)]
    else:
        said = [f"{subject}: {_figures(scores, when)} ({_interval(scores['models'][0])})."]
    if left_out:
        said.append(f"Left out, as trained on: {_count(left_out, 'more row')}.")
    if shared := scores.get("shared_images"):
        said.append(_without_shared(shared, when))
    return " ".join(said)


def _outcome(scores: Scores, when: Sequence[str]) -> Iterator[str]:
    difference, shared = scores["differences"][-1], scores.get("shared_images")
    yield _OUTCOMES[difference["outcome"]].format(_change(scores))
    if difference["outcome"] == "chance" and not (shared and not shared["without"]):
        yield _reach(difference["detectable"])
    if "source_of_gain" in scores:
        yield scores["source_of_gain"]
    if "objection" in difference:
        yield difference["objection"]
    if "content" in scores and difference["outcome"] in ("better", "form"):
        yield f"By correct: {_figures(scores['content'], when)}, {_change(scores['content'])}."


def _without_shared(shared: Scores, when: Sequence[str]) -> str:
    if not (without := shared["without"]):
        return "Every row shares an image with training, so none can show a gain on new images."
    change = f", {_change(without)}" if without["differences"] else ""
    subject = _count(shared["rows"], "row") + (" that share" + "s" * (shared["rows"] == 1))
    return f"Without {subject} an image with training: {_figures(without, when)}{change}."


def _figures(scores: Scores, when: Sequence[str]) -> str:
    first, *others = (f"{model['score']:.3f}" for model in scores["models"])
    return f"{first} {when[0]}, {others[-1]} {when[1]}" if others else first


def _change(scores: Scores) -> str:
    return with_interval(scores["differences"][-1])


def with_interval(difference: Scores) -> str:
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
