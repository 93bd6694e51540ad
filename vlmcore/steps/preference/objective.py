"""Training on the margin between the chosen answer and the rest, over a stored reference."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.kernels.dpo import dpo_terms, ipo_loss
from vlmcore.models.causal import CausalModel
from vlmcore.models.processing.packs import ReplyPack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.store.tables import Table
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, Piece, SumObjective


@dataclass(frozen=True)
class Labels:
    """What the loss reads of some rows besides the policy."""

    reference: Tensor  # [rows, answers]; 0 where a row has fewer
    score: Tensor  # [rows, answers]; infinite where a row has fewer
    tokens: Tensor  # [rows, 1 + answers], with the target's first


@dataclass(frozen=True)
class Loss:
    """DPO's loss and its variants, from each answer's log-probability."""

    beta: float
    tau: float = 0.0  # weighs several rejected answers
    is_ipo: bool = False
    penalty: float = 0.0  # on a fall of the chosen answer's log-probability
    xe_weight: float = 0.0
    xe_of_target: bool = False  # else of the first answer, which is the chosen one

    def terms(self, policy: Tensor, labels: Labels) -> dict[str, Tensor]:
        """[rows] each. `policy` [rows, 1 + answers] holds the target's log-probability first."""
        reference, score, tokens = (
            x.to(policy.device, non_blocking=True) for x in vars(labels).values()
        )
        d = policy[:, 1:] - reference
        terms = dpo_terms(d, score, self.beta, self.tau, self.penalty)
        if self.is_ipo:
            terms["dpo_loss"] = ipo_loss(d / tokens[:, 1:].clamp(min=1), score, self.beta, self.tau)
        if not self.xe_weight:
            return terms | {"loss": terms["dpo_loss"]}
        column = 0 if self.xe_of_target else 1
        xe = -policy[:, column] / tokens[:, column]
        return terms | {"xe_loss": xe, "loss": terms["dpo_loss"] + self.xe_weight * xe}


@dataclass(frozen=True)
class DpoPack:
    """A pack of prompts with their answers, and what the reference made of those."""

    replies: ReplyPack
    slots: list[int]  # each row's place in its step. Empty for a filler.
    labels: Labels | None


class DpoObjective(SumObjective):
    """The mean of `loss` over a step's rows."""

    dropout = False  # the reference had none

    def __init__(
        self, loss: Loss, settings: dict[str, Any], processing: TextProcessing, reference: Table
    ) -> None:
        self.loss, self._settings = loss, settings
        self.processing, self.reference = processing, reference

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings

    def collate(self, pieces: Sequence[Piece], step: int) -> DpoPack:
        rows, targets = [x.example for x in pieces], self.loss.xe_of_target and self.loss.xe_weight
        replies = self.processing.replies(rows, bool(targets))
        return DpoPack(replies, [piece.slot for piece in pieces], self.labels(rows))

    def score(
        self, engine: Engine, pack: DpoPack, step: OptimizerStep
    ) -> tuple[Tensor, dict[str, Tensor]]:
        assert pack.labels is not None
        policy = engine.run(CausalModel.reply_log_probs, pack.replies)[: len(pack.slots)]
        terms = self.loss.terms(policy, pack.labels)
        loss = terms["loss"].sum().float() / max(1, len(step.examples))
        return loss, {name: term.double().sum() for name, term in terms.items()}

    def summarise(self, totals: dict[str, float], rows: int) -> dict[str, float]:
        return {name: total / rows for name, total in totals.items()}

    def stored_terms(
        self, rows: Sequence[Example], found: Iterable[Sequence[float]]
    ) -> dict[str, Tensor]:
        """From the log-probabilities of each row's target and answers."""
        return self.loss.terms(padded(list(found), 0, least=2), self.labels(rows))

    def labels(self, rows: Sequence[Example]) -> Labels:
        tokens = [[*map(len, (row["target_ids"], *row["answer_ids"]))] for row in rows]
        return Labels(
            padded([self.reference[row["reference_key"]]["log_probs"] for row in rows], 0),
            padded([row["score"] for row in rows], math.inf),
            padded(tokens, 0, least=2).long(),
        )


def padded(rows: Sequence[Sequence[float]], fill: float, least: int = 1) -> Tensor:
    width = max(map(len, rows), default=least)
    filled = [[*row, *[fill] * (width - len(row))] for row in rows]
    return torch.tensor(filled, dtype=torch.float64).view(len(rows), width)
