"""Each held-out row's loss and answer, and the metrics of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vlmcore.data.examples import Example, Examples
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.scores import Marks
from vlmcore.models.generation import ROWS_AT_ONCE, Decoder
from vlmcore.models.stages import Inputs
from vlmcore.models.text_processing import TextProcessing
from vlmcore.precompute.computation import PackComputation
from vlmcore.recipes.sft.config import Sft
from vlmcore.recipes.sft.scoring import SftPack, score, summarise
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

    def compute_pack(self, model: Any, rows: list[Example], sft: SftPack) -> list[Value]:
        # A staged model encodes each image once, for the loss and for the answers.
        inputs = None if model.route.general else model.embed(sft.pack)
        columns: list[Any] = self.losses(model, rows, sft, **({"inputs": inputs} if inputs else {}))
        if (limit := self.max_new_tokens) is None:
            columns += [[None] * len(rows)] * 2
        else:
            answers = self._decoded(model, rows, inputs) if inputs else self._generated(model, rows)
            texts = [self.processing.decode(answer) for answer in answers]
            columns += [texts, [len(answer) == limit for answer in answers]]
        return [dict(zip(self.schema.names, x, strict=True)) for x in zip(*columns, strict=True)]

    def losses(
        self, model: Any, rows: list[Example], sft: SftPack, **embedded: Inputs
    ) -> list[list[float]]:
        """The schema's first columns."""
        entropy, right, _ = score(model, sft, False, **embedded)
        return [entropy.tolist(), right.int().tolist(), sft.counts.tolist()]

    def _generated(self, model: Any, rows: list[Example]) -> list[list[int]]:
        ids = [row["input_ids"][: row["prompt_length"]] for row in rows]
        prompts = self.processing.collate(ids, [row["images"] for row in rows], prompts=True)
        return model.answers(prompts, self.max_new_tokens, self.processing.stop_ids)

    def _decoded(self, model: Any, rows: list[Example], inputs: Inputs) -> list[list[int]]:
        assert self.max_new_tokens
        spans = torch.arange(len(inputs.embeds)).split([row["tokens"] for row in rows])
        prompts = [span[: row["prompt_length"]] for span, row in zip(spans, rows, strict=True)]
        chosen = inputs.select(torch.cat(prompts).to(model.device))
        decoder = Decoder(model, self.processing.stop_ids, self.max_new_tokens)
        return decoder.generate(decoder.read(chosen, [*map(len, prompts)]), slots=ROWS_AT_ONCE)


@dataclass(frozen=True)
class SftEvaluator(AnswerEvaluator):
    method: Sft = field(kw_only=True)

    @property
    def has_answers(self) -> bool:
        return self.method.generate

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        entropy, targets = (np.array([v[name] for v in values]) for name in ("entropy", "targets"))
        totals = {name: sum(v[name] for v in values) for name in ("entropy", "right", "targets")}
        totals["mean_entropy"] = float((entropy / targets).sum())
        metrics = summarise(totals, len(values), self.method.loss_average)
        if self.method.generate:
            marks = super().mark(rows, values)
            metrics |= marks.metrics
            if not self.is_aside:
                return replace(marks, metrics=metrics)
        by_row = self.method.loss_average == "row"
        loss = Ratio.mean(entropy / targets) if by_row else Ratio(entropy, targets)
        return Marks(metrics, "loss", loss)

    def doubts(self, before: Marks, after: Marks) -> list[str]:
        doubt = "A lower loss need not mean better answers. Set sft.generate: true to score those."
        return [] if self.method.generate else [doubt]
