"""What a recipe gives the loop: how its rows become packs, and what to do with a step of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vlmcore.data.examples import Example, Examples
from vlmcore.models.base import Model
from vlmcore.train.engine import Engine


@dataclass(frozen=True)
class Piece:
    """One sequence in a pack: a row, or one of its draws. A row's pieces may go to any rank."""

    example: Example
    slot: int  # the row's place in its step
    part: int


@dataclass(frozen=True)
class OptimizerStep:
    """The rows of one update, and this rank's packs of them."""

    number: int  # 0 for held-out rows
    examples: list[Example]  # the whole step's, over all ranks
    packs: list[Any]  # this rank's. Every rank has as many.
    figures: dict[str, float] = field(default_factory=dict)  # to log, about its rows
    samples: list[dict[str, Any]] = field(default_factory=list)  # to show, as rows of a table
    sampling_seconds: float = 0.0  # its share of the devices' time for making its rows


class Objective(ABC):
    """A loss, and the packs that it is taken on."""

    dropout: bool = True
    pieces: int = 1  # for each row

    @property
    def settings(self) -> dict[str, Any]:
        """Its settings that affect the trained weights."""
        return {}

    def held_out_settings(self, rows: Examples) -> dict[str, Any]:
        """What else affects the figures of these held-out rows, which may choose the model."""
        return {}

    def adapt(self, model: Model) -> None:  # noqa: B027
        """Change the model, if the recipe must, before a strategy wraps it."""

    @abstractmethod
    def collate(self, pieces: Sequence[Piece], step: int) -> Any:
        """Build a pack on the host, ahead of its step and perhaps in another process.

        No pieces ask for a filler: a pack that calls the same modules and adds nothing.
        """

    @abstractmethod
    def train(self, engine: Engine, step: OptimizerStep) -> dict[str, float]:
        """Call `engine.backward` once for each pack, with that pack's share of the step's loss.

        Returns the whole step's metrics, with its `loss`. A step may have no rows.
        """

    @abstractmethod
    def evaluate(self, engine: Engine, steps: Iterable[OptimizerStep]) -> dict[str, float]:
        """The metrics of the held-out rows. Gradients are off."""


class SumObjective(Objective):
    """An objective whose loss and metrics are sums over rows, so that each pack stands alone."""

    @abstractmethod
    def score(
        self, engine: Engine, pack: Any, step: OptimizerStep
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The pack's share of the step's loss, and its totals, which every pack names alike."""

    @abstractmethod
    def summarise(self, totals: dict[str, float], rows: int) -> dict[str, float]:
        """The metrics, with the `loss`, from the totals of all packs on all ranks."""

    def train(self, engine: Engine, step: OptimizerStep) -> dict[str, float]:
        return self.train_weighted(engine, step, 1)

    def train_weighted(
        self, engine: Engine, step: OptimizerStep, weight: float
    ) -> dict[str, float]:
        totals = []
        for pack in step.packs:
            loss, own = self.score(engine, pack, step)
            engine.backward(loss if weight == 1 else weight * loss)
            totals.append({name: total.detach() for name, total in own.items()})
        return self._summed(engine, totals, len(step.examples)) if step.examples else {}

    def evaluate(self, engine: Engine, steps: Iterable[OptimizerStep]) -> dict[str, float]:
        totals, rows = [], 0
        for step in steps:
            totals += [self.score(engine, pack, step)[1] for pack in step.packs]
            rows += len(step.examples)
        return self._summed(engine, totals, rows)

    def _summed(
        self, engine: Engine, totals: list[dict[str, Tensor]], rows: int
    ) -> dict[str, float]:
        by_pack = torch.stack([torch.stack([*own.values()]) for own in totals])
        whole = engine.sum(by_pack.double().sum(0)).tolist()
        return self.summarise(dict(zip(totals[0], whole, strict=True)), rows)
