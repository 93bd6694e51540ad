"""LLaDA's loss on the answer (Nie et al., 2025): c times the mean cross-entropy at l masked places.

l is uniform in 1..c, so this bounds the answer's negative log-likelihood, as a causal sum would.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.data.packing import pack
from vlmcore.hashing import seed_from
from vlmcore.kernels.logprobs import segment_sums
from vlmcore.models.masked import MaskedModel
from vlmcore.precompute.computation import PackComputation
from vlmcore.recipes.sft.config import Sft
from vlmcore.steps.imitation.objective import SftLoss
from vlmcore.steps.imitation.scores import Scores
from vlmcore.steps.masked.answerer import MaskedAnswerer
from vlmcore.steps.masked.draws import Draws
from vlmcore.store.tables import Value
from vlmcore.train.objective import Piece

HELD_OUT_DRAWS = range(8)  # the same masks for every model and step


@dataclass(frozen=True)
class MaskedRows:
    """Masked copies of some rows, as one pack."""

    draws: Draws
    counts: Tensor  # [rows], each answer's length. A filler is one row with none.

    @classmethod
    def of(cls, examples: Sequence[Example], draws: Sequence[int], mask_id: int) -> Self:
        wanted = [(example, draw) for example in examples for draw in draws]
        counts = [example["completion_length"] for example in examples] or [0]
        return cls(Draws.of(wanted, mask_id), torch.tensor(counts))


def score(model: MaskedModel, rows: MaskedRows, *_: bool) -> tuple[Tensor, ...]:
    """As for a causal model, but estimated from each row's draws."""
    masked, counts = (
        x.to(model.device, non_blocking=True) for x in (rows.draws.counts, rows.counts)
    )
    log_prob, right = (
        counts * (segment_sums(x.float(), masked) / masked).view(len(counts), -1).mean(1)
        for x in model.scores(rows.draws.pack)
    )
    return -log_prob, right, torch.zeros_like(right)


class DiffusionObjective(SftLoss):
    """Each row gets one new mask at each step."""

    by_row = staticmethod(score)

    def __init__(self, method: Sft, mask_id: int, seed: int) -> None:
        super().__init__(method)
        self.mask_id, self.seed = mask_id, seed

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"sft.mask_token_id": self.mask_id}

    def collate(self, pieces: Sequence[Piece], step: int) -> MaskedRows:
        draws = [seed_from(self.seed, step)] if step else HELD_OUT_DRAWS
        return MaskedRows.of([piece.example for piece in pieces], draws, self.mask_id)


class DiffusionScores(PackComputation):
    """A frozen masked model's loss on each row, and perhaps its answer."""

    name = "diffusion_sft_scores"
    version = 1
    schema = Scores.schema.set(1, pa.field("right", pa.float64()))

    def __init__(self, mask_id: int, answerer: MaskedAnswerer | None) -> None:
        self.mask_id, self.answerer = mask_id, answerer

    @property
    def settings(self) -> dict[str, Any]:
        length = self.answerer and self.answerer.decoding.length
        room = {"data.max_length": self.answerer and self.answerer.encoder.max_length}
        return {"sft.max_new_tokens": length, "sft.mask_token_id": self.mask_id} | room

    def tokens(self, example: Example) -> int:
        return example["tokens"] * len(HELD_OUT_DRAWS)

    def cut(self, examples: Sequence[Example], pack_tokens: int) -> list[list[int]]:
        return pack(list(map(self.tokens, examples)), pack_tokens, padded=True)

    def collate(self, rows: list[Example]) -> MaskedRows:
        return MaskedRows.of(rows, HELD_OUT_DRAWS, self.mask_id)

    def compute_pack(self, model: Any, rows: list[Example], masked: MaskedRows) -> list[Value]:
        entropy, right, _ = (column.tolist() for column in score(model, masked))
        return [
            {"entropy": a, "right": b, "targets": row["completion_length"]}
            | self._answer(model, row)
            for row, a, b in zip(rows, entropy, right, strict=True)
        ]

    def _answer(self, model: MaskedModel, row: Example) -> Value:
        if not self.answerer:
            return {"answer": None, "cut": None}
        return self.answerer.answer(model, row["input_ids"][: row["start"]])
