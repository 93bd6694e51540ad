"""What the teacher gives each row: its own answer, and its distribution at each target."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from vlmcore.data.examples import Example, Examples
from vlmcore.kernels.distill import top_tokens
from vlmcore.kernels.reduction import Reduction
from vlmcore.models.causal import CausalModel
from vlmcore.models.processing.packs import Pack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.computation import PackComputation
from vlmcore.recipes.distill.config import Distill
from vlmcore.steps.encoding import IDS
from vlmcore.steps.imitation.encoder import as_prompts
from vlmcore.steps.imitation.objective import SftPack
from vlmcore.steps.sampler import Generating
from vlmcore.steps.server import ANSWER_SCHEMA
from vlmcore.store.tables import Value


class TeacherAnswers(Generating):
    """The teacher's last answer for each row, as text and as tokens."""

    name = "teacher_answers"
    version = 1
    schema = pa.schema([*ANSWER_SCHEMA, ("ids", IDS)])

    def tokens(self, example: Example) -> int:
        return example["prompt_length"] + self.sampler.max_new_tokens

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 8 * self.sampler.max_new_tokens] * len(examples)

    def collate(self, rows: list[Example]) -> Pack:
        return self.sampler.processing.prompts(as_prompts(rows))

    def compute_pack(self, model: CausalModel, rows: list[Example], prompts: Any) -> list[Value]:
        drawn = self.sampler.draw(model, rows, prompts, 1)
        return [
            {"answer": answer.text, "cut": answer.is_cut, "ids": answer.ids} for [answer] in drawn
        ]


class TopTokens(PackComputation):
    """`ids` [targets, k], and `log_probs` [targets, k + 1] with the rest's last."""

    name = "teacher_top_tokens"
    version = 1
    schema = pa.schema([])

    def __init__(self, processing: TextProcessing, method: Distill, dtype: str) -> None:
        self.processing, self.temperature = processing, method.temperature
        self.vocabulary = tokens_in_use(processing)
        self.k = min(method.top_k, self.vocabulary)
        # float16 has more digits than the bfloat16 logits that these come from.
        self.dtype = torch.float32 if dtype == "float32" else torch.float16

    @property
    def settings(self) -> dict[str, Any]:
        return {"distill.top_k": self.k, "distill.temperature": self.temperature}

    def target_bytes(self) -> int:
        return 4 * self.k + self.dtype.itemsize * (self.k + 1)

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return 400 + self.target_bytes() * count_targets(examples)

    def collate(self, rows: list[Example]) -> SftPack:
        return SftPack.of(self.processing, rows)

    def compute_pack(self, model: CausalModel, rows: list[Example], sft: SftPack) -> list[Value]:
        found = model.reduce(sft.pack, sft.targets, Reduction(self._top)).split(sft.counts.tolist())
        k = self.k
        return [{"ids": x[:, :k].int(), "log_probs": x[:, k:].to(self.dtype)} for x in found]

    def _top(self, logits: Tensor) -> Tensor:
        """float32 holds an id exactly."""
        ids, log_probs = top_tokens(logits[:, : self.vocabulary], self.k, self.temperature)
        return torch.cat([ids.float(), log_probs], 1)


def tokens_in_use(processing: TextProcessing) -> int:
    """A head's rows beyond these are padding, which each size of a family has its own of."""
    return min(len(processing.tokenizer), processing.config.get_text_config().vocab_size)


def count_targets(rows: Examples) -> np.ndarray:
    counts = [np.zeros(0, int)]
    for flags in rows.table["target"].chunks:
        owners = pc.list_parent_indices(flags).filter(flags.flatten())
        counts.append(np.bincount(owners.to_numpy(), minlength=len(flags)))
    return np.concatenate(counts)[rows.positions]
