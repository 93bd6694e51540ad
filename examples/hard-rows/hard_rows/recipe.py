import math
from typing import Any

import numpy as np

from vlmflow.steps import Examples, Precompute, SftRecipe, Step, Table, Train


class HardRowsRecipe(SftRecipe):
    config: Any

    @property
    def steps(self) -> list[Step]:
        prepare, train, evaluate = super().steps
        losses = Precompute(
            self,
            "losses",
            model=lambda: self.base,
            compute=lambda: self.scores(max_new_tokens=None),
            rows=lambda: {"train": self.rows()["train"]},
        )
        assert isinstance(train, Train)
        train.rows = lambda: self.rows() | {"train": self._hardest(losses.filled())}
        return [prepare, losses, train, evaluate]

    def _hardest(self, losses: Table) -> Examples:
        rows = self.rows()["train"].in_canonical_order()
        order = np.argsort([-losses[key]["entropy"] for key in rows.column("key")], kind="stable")
        return rows.select(order[: math.ceil(self.config.hard_rows.share * len(rows))])
