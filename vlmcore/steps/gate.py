"""The step `promote`. Its tables are those of the recipes that `contest.py` adds to the run."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from vlmcore.precompute.job import TableJob
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.precompute import TableStep
from vlmcore.steps.recipe import Recipe, Step
from vlmcore.store.runs import GATE


@dataclass
class Gate(TableStep):
    """The champion answers the held-out rows, and each model answers the guards."""

    kind = "promote"

    def tables(self) -> dict[str, TableJob]:
        """Those that can be filled now. A judge's follow once there are answers."""
        found: dict[tuple[str, str], tuple[str, TableJob]] = {}
        for label, part in self.recipe.contest.items():
            for step in takewhile(lambda step: not step.waits_for(), scoring_steps(part)):
                assert isinstance(step, TableStep)
                for name, job in step.tables().items():
                    found.setdefault((label, job.table.entry.key), (f"{label}.{name}", job))
        return dict(found.values())

    def results(self) -> None:
        return None


def scoring_steps(recipe: Recipe[Any]) -> list[Step]:
    """Those after its rows are prepared and its last model is trained."""
    return [*takewhile(lambda step: step.kind not in ("prepare", "train"), recipe.steps[::-1])][
        ::-1
    ]


def gate_of(recipe: Recipe[Any]) -> list[Step]:
    """A sweep's runs are trials, so only a person puts one of them forward."""
    config = recipe.config
    is_nightly = config.name and config.promote.when != "never" and not recipe.is_of_a_sweep
    if not (recipe.pins.is_put_forward or is_nightly) or recipe.is_trial:
        return []
    holds_out = recipe.steps_of(Evaluate) and config.data.holds_out
    return [Gate(recipe, GATE, rows=recipe.rows)] if holds_out else []
