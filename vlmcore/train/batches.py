"""Where the loop gets its steps: from the job's stored rows, unless a recipe says otherwise."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vlmcore.models.base import Model
from vlmcore.train.engine import Engine
from vlmcore.train.objective import Step
from vlmcore.train.steps import StepBuilder

if TYPE_CHECKING:
    from vlmcore.train.job import TrainJob


class Batches:
    """Every rank makes the same calls."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # as of the last step given. Each checkpoint holds it.

    @property
    def has_ended(self) -> bool:
        """Whether the last step that it gave is to be the training's last."""
        return False

    def can_resume(self, job: "TrainJob", step: int) -> bool:
        """Whether it can give the steps after this one, as an unbroken run would."""
        return True

    def begin(self, job: "TrainJob", model: Model) -> None:
        """`model` is as training starts, before a checkpoint or a strategy has changed it."""

    def steps(
        self, job: "TrainJob", engine: Engine, builder: StepBuilder, numbers: range
    ) -> Iterator[Step]:
        return builder.ahead(job.examples, [(n, job.schedule.rows_of(n)) for n in numbers])

    def evaluate(self, job: "TrainJob", engine: Engine, builder: StepBuilder) -> dict[str, float]:
        """The held-out rows' figures."""
        assert job.held_out is not None
        count = math.ceil(len(job.held_out) / job.settings.batch)
        plan = [(0, rows) for rows in np.array_split(np.arange(len(job.held_out)), count)]
        engine.model.eval()
        with torch.no_grad():
            metrics = job.objective.evaluate(engine, builder.ahead(job.held_out, plan))
        engine.model.start_training(job.objective.dropout)
        return metrics
