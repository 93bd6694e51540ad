"""Training on the margin between the policy's bound and the stored reference's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vlmcore.config.keys import keyed
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.errors import DamagedError, InputError
from vlmcore.evaluation.evaluator import Evaluator
from vlmcore.evaluation.intervals import Auc
from vlmcore.evaluation.scores import Marks
from vlmcore.kernels.kto import auc, kto_loss
from vlmcore.recipes.elbo_kto.config import ElboKto
from vlmcore.recipes.elbo_kto.estimates import estimate
from vlmcore.steps.masked.draws import Draws
from vlmcore.store.tables import Table, Value
from vlmcore.train.engine import Engine
from vlmcore.train.objective import Objective, OptimizerStep, Piece

_LOSS_SETTINGS = {"beta", "lambda_desirable", "lambda_undesirable", "baseline"}


@dataclass(frozen=True)
class KtoPack:
    """Masked copies of rows, and each one's place among its step's draws."""

    draws: Draws
    places: Tensor  # [draws], each one's index in the step's [rows * K]. Empty for a filler.


class KtoObjective(Objective, Evaluator):
    """The KTO loss of a step. It also marks the held-out rows."""

    dropout = False

    def __init__(self, method: ElboKto, mask_id: int, reference: Table | dict[str, Value]) -> None:
        self.method, self.mask_id, self.reference = method, mask_id, reference
        self.pieces = method.draws

    @property
    def settings(self) -> dict[str, Any]:
        return keyed(self.method, "elbo_kto.") | {"elbo_kto.mask_token_id": self.mask_id}

    def collate(self, pieces: Sequence[Piece], step: int) -> KtoPack:
        draws = Draws.of([(piece.example, piece.part) for piece in pieces], self.mask_id)
        for piece, rebuilt in zip(pieces, draws.sums, strict=False):
            if self._reference(piece.example)[1][piece.part] != rebuilt:
                raise DamagedError(
                    f"{origin(piece.example)}: draw {piece.part + 1} is not the mask that its "
                    "B_ref was computed with"
                )
        places = [piece.slot * self.pieces + piece.part for piece in pieces]
        return KtoPack(draws, torch.tensor(places, dtype=torch.long))

    def train(self, engine: Engine, step: OptimizerStep) -> dict[str, float]:
        """z0 needs the whole step's margins. Given them, d loss / d b is a constant for each draw.

        So all packs but one are scored without gradient first, and one pack's graph is alive at
        a time.
        """
        first, *others = step.packs
        with torch.no_grad():
            scores = [engine.run(estimate, pack.draws) for pack in others]
        scores.insert(0, engine.run(estimate, first.draws))
        b = self._gather(engine, step, scores).requires_grad_()
        loss, metrics = self._loss(b.mean(1), step.examples)
        if step.number == 1:
            _require_own_reference(metrics, step.examples)
        slope = torch.autograd.grad(loss, b)[0].flatten().float()
        for pack, score in zip(step.packs, scores, strict=True):
            if not score.requires_grad:
                score = engine.run(estimate, pack.draws)
            weights = slope[pack.places] if len(pack.places) else slope.new_zeros(1)
            engine.backward(score @ weights.to(engine.device, non_blocking=True))
        return metrics

    def evaluate(self, engine: Engine, steps: Iterable[OptimizerStep]) -> dict[str, float]:
        bounds, examples = [], []
        for step in steps:
            scores = [engine.run(estimate, pack.draws) for pack in step.packs]
            bounds.append(self._gather(engine, step, scores).mean(1))
            examples += step.examples
        return self._held_out_metrics(torch.cat(bounds), examples)

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        return self._marks([fmean(value["b"][: self.pieces]) for value in values], list(rows))

    @property
    def is_over_the_start(self) -> bool:
        return True

    def mark_untrained(self, rows: Examples) -> Marks:
        """The starting model's bounds are the reference's."""
        return self._marks([self._reference(example)[0] for example in rows], list(rows))

    def _marks(self, values: list[float], examples: Sequence[Example]) -> Marks:
        bounds = torch.tensor(values, dtype=torch.float64)
        metrics = self._held_out_metrics(bounds, examples)
        margins, desirable = self._margins(bounds, examples)
        measure = Auc(margins.numpy(), desirable.numpy())
        return Marks(metrics, "auc", measure if "auc" in metrics else None)

    def _held_out_metrics(self, bounds: Tensor, examples: Sequence[Example]) -> dict[str, float]:
        """From the policy's B for each row. z0 is taken over them all."""
        metrics = self._loss(bounds, examples)[1]
        kept = ("loss", "margin_abs", "margin_desirable", "margin_undesirable")
        found = {name: metrics.get(name) for name in kept}
        found["auc"] = auc(*self._margins(bounds, examples))
        return {name: value for name, value in found.items() if value is not None}

    def _gather(self, engine: Engine, step: OptimizerStep, scores: list[Tensor]) -> Tensor:
        """Every rank's b, on the host: [rows, K] in float64."""
        b = torch.zeros(len(step.examples) * self.pieces, device=engine.device)
        for pack, score in zip(step.packs, scores, strict=True):
            places = pack.places.to(b.device, non_blocking=True)
            b[places] = score.detach()[: len(places)]
        return engine.sum(b).cpu().double().view(-1, self.pieces)

    def _loss(self, bounds: Tensor, examples: Sequence[Example]) -> tuple[Tensor, dict[str, float]]:
        settings = self.method.model_dump(include=_LOSS_SETTINGS)
        loss, metrics = kto_loss(*self._margins(bounds, examples), **settings)
        lengths = [example["completion_length"] for example in examples]
        return loss, metrics | {"completion_length": fmean(lengths or [0])}

    def _margins(self, bounds: Tensor, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        reference = bounds.new_tensor([self._reference(example)[0] for example in examples])
        desirable = torch.tensor([example["desirable"] for example in examples], dtype=torch.bool)
        return bounds - reference, desirable

    def _reference(self, example: Example) -> tuple[float, list[int]]:
        """B_ref, and the sums that identify its masks."""
        if example["given_b_ref"] is not None:
            return example["given_b_ref"], example["given_sums"]
        value = self.reference[example["key"]]
        return fmean(value["b"][: self.pieces]), value["sums"]


def _require_own_reference(first_step: dict[str, float], examples: Sequence[Example]) -> None:
    """A published file does not name its model, but before any update its margins must be 0."""
    given = [example for example in examples if example["given_b_ref"] is not None]
    # bfloat16 rounds each token's log-probability by about a hundredth.
    if given and first_step["margin_abs"] > 0.05 * first_step["completion_length"]:
        raise InputError(
            f"{origin(given[0])}: the rows' B_ref is not this model's, from which it differs by "
            f"{first_step['margin_abs']:.2f} on average. Name the model that it was computed with, "
            "or take B_ref out of the rows, and the run computes it."
        )
