"""Cross-entropy at a pack's targets. Each pack adds its rows' sums, over the whole step's count."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vlmcore.config.keys import keyed
from vlmcore.config.methods import CrossEntropy
from vlmcore.data.examples import Example
from vlmcore.kernels.logprobs import segment_sums
from vlmcore.kernels.routing import balance_loss
from vlmcore.models.base import Model
from vlmcore.models.causal import CausalModel
from vlmcore.models.processing.packs import Pack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, Piece, SumObjective

_TOTALS = ("entropy", "mean_entropy", "balance", "right", "targets")


@dataclass(frozen=True)
class SftPack:
    """A pack of rows, and where their targets are."""

    pack: Pack
    targets: Tensor  # their indexes in the pack
    counts: Tensor  # [rows], how many each row has. A filler is one row with none.

    @classmethod
    def of(cls, processing: TextProcessing, examples: Sequence[Example]) -> "SftPack":
        ids, media = ([example[name] for example in examples] for name in ("input_ids", "images"))
        flags = [example["target"] for example in examples] or [[False]]
        return cls(
            processing.collate(ids, media),
            torch.from_numpy(np.flatnonzero(np.concatenate(flags))),
            torch.tensor([sum(row) for row in flags]),
        )


def score(
    model: CausalModel, sft: SftPack, routers: bool = False, evenly: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's summed cross-entropy, count of right guesses, and router balance loss."""
    tokens, counts = sft.pack.input_ids[sft.targets], sft.counts.to(model.device, non_blocking=True)
    log_probs, is_top, router_logits = model.score(sft.pack, sft.targets, tokens, routers, evenly)
    balance = log_probs.new_zeros(len(counts))
    if router_logits:
        top_k = model.language_model.config.num_experts_per_tok
        balance = balance_loss(router_logits, counts.new_tensor(sft.pack.lengths), top_k)
    return -segment_sums(log_probs, counts), segment_sums(is_top.float(), counts), balance


def summarise(totals: Mapping[str, float], rows: int, average: str) -> dict[str, float]:
    """From sums over rows of `entropy`, `mean_entropy`, `right` and `targets`."""
    by_token = totals["entropy"] / totals["targets"]
    loss = by_token if average == "token" else totals["mean_entropy"] / rows
    return {"loss": loss, "token_accuracy": totals["right"] / totals["targets"]}


class SftLoss(SumObjective):
    """A subclass makes packs that have `counts`, and scores their rows as `score` does."""

    by_row: ClassVar[Any]

    def __init__(self, method: CrossEntropy) -> None:
        self.method = method

    @property
    def settings(self) -> dict[str, Any]:
        return keyed(self.method, "sft.")

    def score(
        self, engine: Engine, pack: Any, step: OptimizerStep
    ) -> tuple[Tensor, dict[str, Tensor]]:
        weight = self.method.router_loss_weight if torch.is_grad_enabled() else 0
        by_token = self.method.loss_average == "token"
        entropy, right, balance = engine.run(self.by_row, pack, weight > 0, by_token)
        counts = pack.counts.to(engine.device, torch.float32, non_blocking=True)
        columns = entropy, entropy / counts.clamp(min=1), balance * (counts > 0), right, counts
        totals = dict(zip(_TOTALS, torch.stack(columns).sum(1), strict=True))
        rows, balance = max(1, len(step.examples)), totals["balance"]
        if by_token:
            loss = totals["entropy"] / max(1, sum(sum(e["target"]) for e in step.examples))
        else:
            loss = totals["mean_entropy"] / rows
        return loss + weight * balance / rows, totals

    def summarise(self, totals: dict[str, float], rows: int) -> dict[str, float]:
        metrics = summarise(totals, rows, self.method.loss_average)
        if torch.is_grad_enabled():  # held-out rows have the cross-entropy alone
            metrics["target_tokens"] = int(totals["targets"])
            if weight := self.method.router_loss_weight:
                metrics["router_loss"] = totals["balance"] / rows
                metrics["loss"] += weight * metrics["router_loss"]
        return metrics


class SftObjective(SftLoss):
    """That loss for a causal model, whose `new_ids` train too."""

    by_row = staticmethod(score)

    def __init__(
        self, method: CrossEntropy, processing: TextProcessing, new_ids: Sequence[int] = ()
    ) -> None:
        super().__init__(method)
        self.processing, self.new_ids = processing, list(new_ids)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"sft.new_tokens": self.new_ids} if self.new_ids else {})

    def adapt(self, model: Model) -> None:
        model.tuned_tokens = self.new_ids

    def collate(self, pieces: Sequence[Piece], step: int) -> SftPack:
        return SftPack.of(self.processing, [piece.example for piece in pieces])
