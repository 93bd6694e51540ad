"""DPO's objective, with the CHAIR figures of its training rows and of held-out answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from vlmcore.config.keys import keyed
from vlmcore.data.examples import Example, Examples
from vlmcore.hashing import digest
from vlmcore.kernels.dpo import preference_weights
from vlmcore.recipes.chair_dpo import chair
from vlmcore.recipes.chair_dpo.config import ChairDpo
from vlmcore.recipes.chair_dpo.preferences import MEASURES
from vlmcore.recipes.chair_dpo.tables import trial_values
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary
from vlmcore.steps.preference.objective import DpoObjective, DpoPack, Loss, padded
from vlmcore.steps.sampler import Sampler
from vlmcore.store.tables import Table, Value
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, Piece

_HELD_OUT = ("loss", "dpo_loss", "reward_margin", "reward_accuracy", "margin_abs")


def loss_of(method: ChairDpo) -> Loss:
    return Loss(method.beta, method.tau, xe_weight=method.xe_weight, xe_of_target=True)


class ChairObjective(DpoObjective):
    """Its held-out rows are answered and scored by CHAIR, also during training."""

    dropout = True  # as in the published runs

    def __init__(
        self, method: ChairDpo, sampler: Sampler, vocabulary: Vocabulary, reference: Table
    ) -> None:
        super().__init__(
            loss_of(method), keyed(method, "chair_dpo."), sampler.processing, reference
        )
        self.sampler, self.vocabulary = sampler, vocabulary

    def held_out_settings(self, rows: Examples) -> dict[str, Any]:
        objects = digest([list(own) for own in rows.column("objects")])
        own = {"chair_dpo.vocabulary": self.vocabulary.fingerprint, "chair_dpo.objects": objects}
        return self.sampler.settings | own

    def collate(self, pieces: Sequence[Piece], step: int) -> DpoPack:
        """Held-out rows get no labels, since they may have no answers."""
        if step or not pieces:
            return super().collate(pieces, step)
        replies = self.processing.replies([piece.example for piece in pieces], targets=True)
        return DpoPack(replies, [piece.slot for piece in pieces], None)

    def train(self, engine: Engine, step: OptimizerStep) -> dict[str, float]:
        metrics = super().train(engine, step)
        columns = {name: [row[name] for row in step.examples] for name in MEASURES}
        return metrics and metrics | measure_means(columns, self.loss.tau)

    def evaluate(self, engine: Engine, steps: Iterable[OptimizerStep]) -> dict[str, float]:
        rows: list[Example] = []
        trials: list[Value] = []
        for step in steps:
            for pack in step.packs:
                own = [step.examples[slot] for slot in pack.slots]
                rows += own
                trials += engine.run(trial_values, self.sampler, own, pack.replies)
        totals = self.held_out_totals(rows, trials)
        whole = engine.sum(torch.tensor(list(totals.values()), dtype=torch.float64))
        return held_out_metrics(dict(zip(totals, whole.tolist(), strict=True)))

    def held_out_totals(self, rows: Sequence[Example], trials: Sequence[Value]) -> dict[str, float]:
        """Sums over rows, with the same names whatever the rows."""
        pairs = list(zip(rows, trials, strict=True))
        totals = chair.tally(self.vocabulary, ((t["answer"], row["objects"]) for row, t in pairs))
        xe = [
            -t["target_log_prob"] / len(row["target_ids"]) for row, t in pairs if row["target_ids"]
        ]
        ranked = [(row, trial) for row, trial in pairs if row["answer_ids"]]
        found = ([trial["target_log_prob"], *trial["log_probs"]] for _, trial in ranked)
        terms = self.stored_terms([row for row, _ in ranked], found)
        totals |= {"xe": sum(xe), "targets": len(xe), "preferences": len(ranked)}
        return totals | {name: terms[name].sum().item() for name in _HELD_OUT}


def held_out_metrics(totals: Mapping[str, float]) -> dict[str, float]:
    """Those that no row has the replies for are left out."""
    metrics = chair.summarise(totals)
    if totals["targets"]:
        metrics["xe"] = totals["xe"] / totals["targets"]
    if totals["preferences"]:
        metrics |= {name: totals[name] / totals["preferences"] for name in _HELD_OUT}
    return metrics


def measure_means(columns: Mapping[str, Sequence[Sequence[float]]], tau: float) -> dict[str, float]:
    """The `MEASURES` of the chosen answers, and of the rejected as the loss weighs them."""
    chosen, rejected = preference_weights(padded(columns["score"], math.inf), tau)
    return {
        f"{name}_{side}": (padded(columns[name], 0) * weights).sum(1).mean().item()
        for name in MEASURES
        for side, weights in (("chosen", chosen), ("rejected", rejected))
    }
