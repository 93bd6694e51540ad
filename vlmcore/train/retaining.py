"""`retain`: a second objective, on a few other rows in every step."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from vlmcore.data.examples import Examples
from vlmcore.data.schedule import shuffled
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, SumObjective

_order = lru_cache(maxsize=2)(shuffled)


@dataclass(frozen=True)
class Retaining:
    """Its rows go round in an order of their own, whatever the training's epochs are."""

    objective: SumObjective
    examples: Examples  # in canonical order
    weight: float
    rows_a_step: int
    seed: int

    @property
    def settings(self) -> dict[str, Any]:
        own = {"weight": self.weight, "rows_a_step": self.rows_a_step}
        return {"retain": self.objective.settings | own | {"rows": self.examples.digest()}}

    def rows_of(self, step: int) -> Examples:
        """Step 0, which only warms up, has none."""
        count, first = len(self.examples), (step - 1) * self.rows_a_step
        places = (divmod(n, count) for n in range(first, first + self.rows_a_step) if step)
        chosen = [_order(count, self.seed, "retain", epoch)[place] for epoch, place in places]
        return self.examples.select(np.array(chosen, int))

    def train(self, engine: Engine, step: OptimizerStep) -> dict[str, float]:
        found = self.objective.train_weighted(engine, step, self.weight)
        return {"retain_kl": found["kl"]} if found else {}
