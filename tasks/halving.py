"""Successive halving (Jamieson and Talwalkar, 2016): which of a sweep's runs go on at a rung."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vlmcore.config.run import Config
from vlmcore.errors import InputError
from vlmcore.hashing import digest
from vlmcore.metrics import METRICS
from vlmcore.steps.opening import recipe_of, step_kinds
from vlmcore.steps.train import Train
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.reporting.comparable import judged_under
from vlmflow.tasks.train import rung_of

FACTOR = 3  # one run in so many goes on, to so many times as many steps


@dataclass(frozen=True)
class Standing:
    """How a run does on its validation rows at a rung."""

    figure: str
    value: float | None  # None if those rows give no such figure
    terms: str  # runs compete only with those whose figure means the same

    @property
    def cost(self) -> float:
        sign = -1 if METRICS[self.figure].best == "highest" else 1
        return math.inf if self.value is None else sign * self.value


def shares_of(runs: int) -> list[float]:
    """Of a training's steps, at each rung. Before a ninth, a run is still warming up."""
    return [1 / FACTOR**2, 1 / FACTOR] if runs > FACTOR else [1 / FACTOR]


def require_halvable(config: Config) -> None:
    if "train" not in (kind for name, kind in step_kinds(config).items() if "." not in name):
        raise InputError(
            f"--halving cuts a run's last stage short, and {config.recipe} trains nothing"
        )
    if not config.data.holds_out:
        raise InputError(
            "--halving judges runs on a validation split, which only a run with held-out rows "
            "has. Set data.eval or data.eval_share."
        )


def standing_of(record: RunRecord, store: Store, share: float) -> Standing | None:
    """None for a training that got past the rung unjudged, and so has been paid for."""
    job = recipe_of(record, store).steps_of(Train)[-1].job()
    if not (rung := rung_of(job, share)) or (figures := rung.figures()) is None:
        return None
    figure = job.settings.chooses_by or job.settings.figures[0]
    # A smaller weight or a nearer teacher lowers a loss, whatever the model has learned.
    scale = job.objective.settings if "loss_average" in METRICS[figure].judged_by else {}
    terms = digest([figure, rung.rows, scale, judged_under(record, METRICS[figure])])
    return Standing(figure, figures.get(figure), terms)


def going_on(standings: Sequence[Standing | None]) -> list[bool]:
    """The best third of each set of rivals, with all that tie with the last of them."""

    def goes_on(own: Standing) -> bool:
        costs = sorted(x.cost for x in standings if x and x.terms == own.terms)
        return own.cost <= costs[math.ceil(len(costs) / FACTOR) - 1]

    return [own is None or goes_on(own) for own in standings]
