"""Each row's loss and greedy answer under a frozen model."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from vlmcore.data.examples import Example
from vlmcore.models.causal import CausalModel
from vlmcore.models.processing.packs import ROWS_AT_ONCE
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.computation import PackComputation
from vlmcore.steps.imitation.encoder import as_prompts
from vlmcore.steps.imitation.objective import SftPack, score
from vlmcore.store.tables import Value


class Scores(PackComputation):
    """A frozen model's loss on each row and, with `max_new_tokens`, its greedy last answer."""

    name = "sft_scores"
    version = 1
    schema = pa.schema(
        [
            *(("entropy", pa.float64()), ("right", pa.int32()), ("targets", pa.int32())),
            *(("answer", pa.string()), ("cut", pa.bool_())),
        ]
    )

    def __init__(self, processing: TextProcessing, max_new_tokens: int | None) -> None:
        self.processing, self.max_new_tokens = processing, max_new_tokens

    @property
    def settings(self) -> dict[str, Any]:
        return {"sft.max_new_tokens": self.max_new_tokens}

    @property
    def answer_limit(self) -> int | None:
        return self.max_new_tokens

    def collate(self, rows: list[Example]) -> SftPack:
        return SftPack.of(self.processing, rows)

    def compute_pack(self, model: CausalModel, rows: list[Example], sft: SftPack) -> list[Value]:
        sft = replace(sft, pack=model.embedded(sft.pack))
        columns: list[Any] = self.losses(model, rows, sft)
        if (limit := self.max_new_tokens) is None:
            columns += [[None] * len(rows)] * 2
        else:
            prompts = self.processing.prompts(as_prompts(rows), within=sft.pack)
            answers = model.answers(prompts, limit, self.processing.stop_ids, at_once=ROWS_AT_ONCE)
            texts = [self.processing.decode(answer) for answer in answers]
            columns += [texts, [len(answer) == limit for answer in answers]]
        return [dict(zip(self.schema.names, x, strict=True)) for x in zip(*columns, strict=True)]

    def losses(self, model: CausalModel, rows: list[Example], sft: SftPack) -> list[list[float]]:
        """The schema's first columns."""
        entropy, right, _ = score(model, sft)
        return [entropy.tolist(), right.int().tolist(), sft.counts.tolist()]
