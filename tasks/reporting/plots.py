"""Training curves as a picture."""

import io
from collections.abc import Mapping
from pathlib import Path

from vlmcore.store.journal import Entry, Journal
from vlmcore.store.runs import RunRecord, StepRecord

Curve = list[tuple[int, float]]


def main_figure(logged: Mapping[str, float] | None) -> str:
    """Of a training step's figures. Where there is a reward, the loss stays near 0."""
    return "reward" if "reward" in (logged or ()) else "loss"


def panel(step: StepRecord, entries: list[Entry]) -> tuple[str, str]:
    """Its title, and the figure that it shows."""
    return step.name, main_figure(entries[0].get("train"))


def main_curve(step: StepRecord, entries: list[Entry], kind: str = "train") -> Curve:
    """`kind` is `train` or `eval`."""
    own, figure = (entry for entry in entries if step.owns(entry)), panel(step, entries)[1]
    return [(entry["step"], entry[kind][figure]) for entry in own if figure in entry.get(kind, ())]


def stages(record: RunRecord) -> list[tuple[StepRecord, list[Entry]]]:
    """Each training step that has begun, with what it has logged."""
    logged = [(step, Journal(Path(step.curves)).read()) for step in record.steps if step.curves]
    return [(step, entries) for step, entries in logged if entries]


def plot_curves(panels: Mapping[tuple[str, str], Mapping[str, Curve]]) -> bytes:
    """A PNG with a panel for each stage, and in it a line for each label."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(3 + 4 * len(panels), 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, ((title, shown), lines) in zip(all_axes, panels.items(), strict=True):
        drawn = {
            label: axes.plot(*zip(*curve, strict=True), marker="." * (len(curve) < 50))[0]
            for label, curve in lines.items()
            if curve
        }
        axes.set(title=title, xlabel="step", ylabel=shown)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(drawn.values(), drawn.keys())
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()
