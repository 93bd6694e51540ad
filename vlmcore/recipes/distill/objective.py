"""The student's divergence from the teacher, summed over targets and divided by the step's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vlmcore.config.keys import keyed
from vlmcore.data.examples import Example
from vlmcore.kernels.logprobs import segment_sums
from vlmcore.models.causal import CausalModel
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.job import TableJob
from vlmcore.recipes.distill.config import Distill
from vlmcore.recipes.distill.encoder import teachers_row
from vlmcore.recipes.distill.teacher import Distributions
from vlmcore.steps.imitation.objective import SftPack
from vlmcore.store.tables import Value
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, Piece, SumObjective

SUMS = ("kl", "entropy", "agreeing", "right", "mass", "targets")


def row_sums(
    model: CausalModel,
    sft: SftPack,
    taught: Sequence[Value],
    teacher: Distributions,
    reverse: bool = False,
    mix: tuple[float, ...] = (),
) -> Tensor:
    """[rows, SUMS]. `taught` is the teacher's value for each row, and is empty for a filler."""
    reduction = replace(teacher.reduction(taught, sft, reverse), mix=mix)
    terms = model.reduce(sft.pack, sft.targets, reduction)
    mass = teacher.kept_mass(reduction).to(terms.device, non_blocking=True)
    terms = torch.cat([terms, mass[:, None], torch.ones_like(mass)[:, None]], 1)
    return segment_sums(terms, sft.counts.to(terms.device, non_blocking=True))


def summarise(totals: Mapping[str, float], method: Distill) -> dict[str, float]:
    kl, entropy, agreeing, right, mass, _ = (totals[name] / totals["targets"] for name in SUMS)
    return {
        "loss": method.temperature**2 * kl + method.ce_weight * entropy,
        **{"kl": kl, "ce": entropy, "token_accuracy": right},
        **{"top_token_agreement": agreeing, "top_k_mass": mass},
    }


@dataclass(frozen=True)
class DistillPack:
    """A pack of rows, and the teacher's distributions at their targets."""

    sft: SftPack
    taught: list[Value]
    for_teacher: SftPack | None  # in place of those values, if it is online


class DistillObjective(SumObjective):
    """T² times the divergence, plus `ce_weight` times the cross-entropy.

    On the student's own answers it is KL(student || teacher) (Agarwal et al., arXiv 2306.13649).
    """

    def __init__(self, method: Distill, processing: TextProcessing, teacher: TableJob) -> None:
        self.method, self.processing, self.teacher = method, processing, teacher
        assert isinstance(teacher.computation, Distributions)
        self._distributions = teacher.computation
        self._is_on_policy = method.answers == "student"
        self._frozen: nn.Module | None = None

    @property
    def settings(self) -> dict[str, Any]:
        own = keyed(self.method, "distill.") | {"distill.teacher": self.teacher.table.entry.key}
        return own | ({"distill.answers": "student"} if self._is_on_policy else {})

    def collate(self, pieces: Sequence[Piece], step: int) -> DistillPack:
        rows: list[Example] = [piece.example for piece in pieces]
        sft = SftPack.of(self.processing, rows)
        if self.method.online and step and rows:
            return DistillPack(sft, [], self._distributions.collate(list(map(teachers_row, rows))))
        return DistillPack(sft, [self.teacher.table[row["teacher_key"]] for row in rows], None)

    def score(
        self, engine: Engine, pack: DistillPack, step: OptimizerStep
    ) -> tuple[Tensor, dict[str, Tensor]]:
        method, taught = self.method, pack.taught
        # This comes in the empty step that precedes training, so it cannot disturb dropout's seed.
        if method.online and self._frozen is None:
            self._frozen = self.teacher.load(engine.device)
        if pack.for_teacher:
            assert isinstance(self._frozen, CausalModel)
            with torch.no_grad():
                taught = self._distributions.compute_pack(self._frozen, [], pack.for_teacher)
        of_kl, of_entropy, *_ = mix = method.temperature**2, method.ce_weight, 0.0, 0.0
        sums = engine.run(row_sums, pack.sft, taught, self._distributions, self._is_on_policy, mix)
        totals = dict(zip(SUMS, sums.sum(0), strict=True))
        loss = of_kl * totals["kl"] + of_entropy * totals["entropy"]
        return loss / max(1, sum(sum(row["target"]) for row in step.examples)), totals

    def summarise(self, totals: dict[str, float], rows: int) -> dict[str, float]:
        own = {"target_tokens": int(totals["targets"])} if torch.is_grad_enabled() else {}
        return summarise(totals, self.method) | own
