"""The objective of all three stages. A step's loss is the mean over its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vlmcore.config.keys import flatten, keyed, lasting
from vlmcore.data.examples import Example
from vlmcore.hashing import seed_from
from vlmcore.kernels.latent_visibility import Role, curriculum_share, masked_tokens, uniform_share
from vlmcore.models.base import Model
from vlmcore.models.processing.packs import PackedRows
from vlmcore.precompute.job import TableJob
from vlmcore.recipes.monet.config import ImageMask, Monet
from vlmcore.recipes.monet.gradient import SUMS, Aligning, MonetBatch, pack_sums
from vlmcore.recipes.monet.marks import TOKENS
from vlmcore.recipes.monet.structure import Structure
from vlmcore.recipes.monet.teachers import Teacher
from vlmcore.recipes.monet.views import View
from vlmcore.train.engine import Engine
from vlmcore.train.objective import OptimizerStep, Piece, SumObjective

BY_LAYER = "alignment_by_layer/"


@dataclass(frozen=True)
class Masking:
    """Stage 3's image mask, over a stage of `steps` steps."""

    settings: ImageMask
    seed: int
    steps: int

    def draw(self, examples: Sequence[Example], structure: Structure, step: int) -> Tensor:
        mask, masked = self.settings, torch.zeros_like(structure.roles, dtype=torch.bool)
        tokens = structure.where(Role.QUESTION_IMAGE)
        for example, own in zip(examples, tokens.split(structure.counts(tokens)), strict=True):
            base = seed_from(self.seed, "image_mask", example["identity"])
            if mask.schedule == "uniform":
                share = uniform_share(base, step, mask.max)
            else:
                share = curriculum_share(step, self.steps, mask.start, mask.end, mask.schedule)
            masked[own[masked_tokens(base, step, len(own), share)]] = True
        return masked


@dataclass(frozen=True)
class MonetPack:
    """A batch, and the teacher's own if that is online."""

    batch: MonetBatch
    for_teacher: tuple[PackedRows, Structure] | None = None  # the same rows, for an online one


@dataclass
class MonetObjective(SumObjective):
    """Stage 1 has neither `aligning` nor `teacher`."""

    view: View
    fingerprint: str  # of the view's processor
    emphasis: float
    method: Monet
    aligning: Aligning | None = None
    teacher: TableJob | None = None
    masking: Masking | None = None
    _frozen: Any = field(default=None, init=False, repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        own: dict[str, Any] = {"processing": self.fingerprint, "emphasis": self.emphasis}
        if self.aligning and self.teacher:
            own["teacher"] = self.teacher.table.entry.key  # stored or online, the same states
            own["cosine_axis"] = self.aligning.axis
            own["alignment_weights"] = [self.aligning.through_latents, self.aligning.direct]
        if self.masking:
            own["image_mask"] = lasting(self.masking.settings)
        return self.view.settings | keyed(self.method, "monet.") | flatten(own, "monet.")

    def adapt(self, model: Model) -> None:
        model.tuned_tokens = self.view.processing.tokenizer.convert_tokens_to_ids(list(TOKENS))

    def collate(self, pieces: Sequence[Piece], step: int) -> MonetPack:
        examples = [piece.example for piece in pieces]
        pack, structure = self.view.pack(examples)
        if self.masking and examples and step:  # held-out rows are never masked
            structure = replace(structure, masked=self.masking.draw(examples, structure, step))
        batch = MonetBatch.of(pack, structure, self.emphasis, self.method)
        if not (self.teacher and examples):
            return MonetPack(batch)
        if self._is_online:
            return MonetPack(batch, self._computation.collate(examples))
        stored = [self.teacher.table[example["key"]]["states"] for example in examples]
        return MonetPack(replace(batch, teacher=torch.cat(stored, 1)))

    @property
    def _is_online(self) -> bool:
        return self.method.teacher == "online"

    @property
    def _computation(self) -> Teacher:
        assert self.teacher and isinstance(self.teacher.computation, Teacher)
        return self.teacher.computation

    def score(
        self, engine: Engine, pack: MonetPack, step: OptimizerStep
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch = pack.batch
        # This comes in the empty step that precedes training, so it cannot disturb dropout's seed.
        if self._is_online and self.teacher and self._frozen is None:
            self._frozen = self.teacher.load(engine.device)
            self._frozen.feature_writer = engine.model.feature_writer  # they have the same tower
        if pack.for_teacher:
            with torch.no_grad():
                states = self._computation.states(self._frozen, *pack.for_teacher)
            batch = replace(batch, teacher=torch.cat(states, 1))
        loss, sums = pack_sums(engine, batch, self.aligning)
        layers = self.aligning.layers if self.aligning else ()
        names = [*SUMS, *(f"{BY_LAYER}{layer:02d}" for layer in layers)]
        return loss / max(1, len(step.examples)), dict(zip(names, sums, strict=True))

    def summarise(self, totals: dict[str, float], rows: int) -> dict[str, float]:
        metrics = {"loss": totals["ce"] / rows, "ce": totals["ce"] / rows}
        if totals["observed"]:
            metrics["observation_accuracy"] = totals["right"] / totals["observed"]
        if totals["blocks"]:
            metrics["start_probability"] = totals["opened"] / totals["blocks"]
        if self.aligning:
            by_layer = {name: x for name, x in totals.items() if name.startswith(BY_LAYER)}
            metrics["alignment"] = fmean(by_layer.values()) / rows
            metrics["loss"] += self.aligning.through_latents * metrics["alignment"]
            metrics |= {name: total / rows for name, total in by_layer.items()}
        return metrics
