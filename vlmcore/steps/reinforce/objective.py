"""The clipped policy loss on a step's answers: a mean over each one's tokens, then over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmcore.kernels.grpo import TokenLoss
from vlmcore.models.base import Model
from vlmcore.steps.reinforce.rollouts import Rollouts
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, Piece, SumObjective


@dataclass(frozen=True)
class GrpoPack:
    """A pack of sampled answers, and what the loss reads of each token."""

    answers: Any
    columns: Tensor  # [4, tokens]: sampled, reference, advantage, and share of the step's loss


class GrpoObjective(SumObjective):
    """Its rows are chunks, whose `credit` gives each answer's advantage and share, by its ids."""

    dropout = False  # the samples had none

    def __init__(self, rollouts: Rollouts, settings: dict[str, Any]) -> None:
        self.rollouts, self._settings, method = rollouts, settings, rollouts.method
        self.loss = TokenLoss(method.clip_low, method.clip_high, method.clip_dual, method.kl_weight)

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings | self.rollouts.settings

    def adapt(self, model: Model) -> None:
        self.rollouts.adapt(model)

    def collate(self, pieces: Sequence[Piece], step: int) -> GrpoPack:
        chunks, columns = [piece.example for piece in pieces], [torch.zeros(4, 0)]
        for chunk, sample in ((x, own) for x in chunks for own in x["samples"]):
            (advantage, share), count = chunk["credit"][tuple(sample.ids)], len(sample.sampled)
            log_probs = sample.sampled, sample.reference or sample.sampled
            columns.append(torch.tensor([*log_probs, [advantage] * count, [share / count] * count]))
        return GrpoPack(self.rollouts.collate(chunks), torch.cat(columns, 1))

    def score(
        self, engine: Engine, pack: GrpoPack, step: OptimizerStep
    ) -> tuple[Tensor, dict[str, Tensor]]:
        policy = engine.run(self.rollouts.log_probs, pack.answers)
        *others, shares = pack.columns.to(policy.device, non_blocking=True)
        terms = self.loss.terms(policy, *others)
        totals = {name: (term * shares).sum() for name, term in terms.items()}
        return totals["loss"], totals

    def summarise(self, totals: dict[str, float], rows: int) -> dict[str, float]:
        return {name: x for name, x in totals.items() if name != "kl" or self.loss.kl_weight}
