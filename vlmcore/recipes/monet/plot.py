"""A stage's alignment by layer, at a few of its steps."""

import io
from collections.abc import Sequence

import numpy as np

from vlmcore.recipes.monet.objective import BY_LAYER
from vlmcore.store.journal import Entry

_LINES = 5


def alignment_plot(stage: str, curves: Sequence[Entry]) -> bytes | None:
    """A PNG, if the curves hold any alignment."""
    steps = [entry for entry in curves if "alignment" in entry.get("train", ())]
    if not steps:
        return None
    from matplotlib.figure import Figure  # workers and ranks need not wait for it

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index in np.unique(np.linspace(0, len(steps) - 1, _LINES).round().astype(int)):
        points = sorted(
            (int(name.removeprefix(BY_LAYER)), value)
            for name, value in steps[index]["train"].items()
            if name.startswith(BY_LAYER)
        )
        axes.plot(*zip(*points, strict=True), marker=".", label=f"step {steps[index]['step']}")
    axes.set(title=f"{stage}: alignment by layer", xlabel="layer", ylabel="1 - cosine")
    axes.legend()
    figure.savefig(png := io.BytesIO(), format="png", dpi=120)
    return png.getvalue()
