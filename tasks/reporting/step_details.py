"""What a step has done, in the words that both the terminal and the run's page show."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

BEFORE_AND_AFTER = ("held out", "before", "after", "change")
_HEADLINES = ("loss", "margin_abs")


def before_and_after(metrics: Mapping[str, float]) -> list[list[str]]:
    """The rows of a table under `BEFORE_AND_AFTER`."""
    return [
        [name, f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"]
        for name, after in metrics.items()
        if (before := metrics.get(f"{name}_before")) is not None
    ]


def step_details(step: Mapping[str, Any], tasks: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each topic. `step` has a `StepRecord`'s fields, but for those that are None."""
    lines, counts = [], []
    if "job" in step and step["state"] != "reused":
        lines.append(f"Slurm job {step['job']['id']} is {step['job']['state']}")
    if "rows_computed" in step or "rows_computed_earlier" in step:
        earlier = step.get("rows_computed_earlier", 0)
        computed, reused = step.get("rows_computed", 0) + earlier, step.get("rows_reused", 0)
        counts.append(f"{computed:,} rows computed, {max(0, reused - earlier):,} reused")
    if now := step.get("progress"):
        counts.append("step {step:,} of {steps:,}, loss {loss:.4f}".format(**now))
        counts.append(f"{timedelta(seconds=now['seconds_left'])} left")
    if "resumed_from" in step:
        counts.append(f"resumed after step {step['resumed_from']:,}")
    if "saved_after" in step:
        counts.append(f"saved after step {step['saved_after']:,}")
    if tasks:
        done = sum(task["state"] == "completed" for task in tasks)
        counts.append(f"{done:,} of {len(tasks):,} tasks done")
    if failed := step.get("failed_rows"):
        counts.append(f"went on without {len(failed):,} rows")
    first, last = step.get("first", {}), step.get("last", {})
    ends = [f"{n} {first[n]:.4f} → {last[n]:.4f}" for n in _HEADLINES if n in first and n in last]
    figures = step.get("metrics", {})
    tabled = {name + end for name, *_ in before_and_after(figures) for end in ("", "_before")}
    metrics = [f"{name} {value:.4f}" for name, value in figures.items() if name not in tabled]
    lines += [", ".join(parts) for parts in (counts, ends, metrics) if parts]
    if step["name"] != "evaluate" and step.get("scores"):  # which the run's own verdict is not
        lines.append(step["scores"]["verdict"])
    if "best" in step:
        kept = "kept step {step} of {last_step}, with the best held-out {figure} ({value:.4f})"
        lines.append(kept.format(**step["best"]))
    return lines
