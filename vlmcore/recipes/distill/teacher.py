"""What the teacher gives each row: its own answer, and its distribution at each target."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from vlmcore.data.examples import Example, Examples
from vlmcore.kernels.distill import divergence_terms, exact_terms, top_tokens
from vlmcore.kernels.reduction import Reduction
from vlmcore.models.causal import CausalModel
from vlmcore.models.families.registry import family_of
from vlmcore.models.processing.packs import Pack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.source import Source
from vlmcore.precompute.computation import PackComputation
from vlmcore.recipes.distill.config import Distill
from vlmcore.steps.encoding import IDS
from vlmcore.steps.imitation.encoder import as_prompts
from vlmcore.steps.imitation.objective import SftPack
from vlmcore.steps.sampler import Generating
from vlmcore.steps.server import ANSWER_SCHEMA
from vlmcore.store.deferred import read
from vlmcore.store.tables import Value


class TeacherAnswers(Generating):
    """A model's last answer for each row, as text and as tokens. It may be the student's."""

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


class Distributions(PackComputation):
    """What is stored of the teacher at each target, and how a student's logits are set by it."""

    schema = pa.schema([])

    def __init__(self, processing: TextProcessing, method: Distill, dtype: str) -> None:
        self.processing, self.temperature = processing, method.temperature
        self.vocabulary = tokens_in_use(processing)

    @abstractmethod
    def target_bytes(self) -> int: ...

    @abstractmethod
    def reduction(self, taught: Sequence[Value], sft: SftPack, reverse: bool) -> Reduction:
        """To [targets, 4], as `divergence_terms` has them. A filler has no `taught`."""

    def kept_mass(self, reduction: Reduction) -> Tensor:
        """[targets], of the teacher's probability."""
        return torch.ones(len(reduction.columns[0]))

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return 400 + self.target_bytes() * count_targets(examples)

    def collate(self, rows: list[Example]) -> SftPack:
        return SftPack.of(self.processing, rows)


class TopTokens(Distributions):
    """`ids` [targets, k], and `log_probs` [targets, k + 1] with the rest's last."""

    name = "teacher_top_tokens"
    version = 1

    def __init__(self, processing: TextProcessing, method: Distill, dtype: str) -> None:
        super().__init__(processing, method, dtype)
        self.k = min(int(method.top_k), self.vocabulary)
        # float16 has more digits than the bfloat16 logits that these come from.
        self.dtype = torch.float32 if dtype == "float32" else torch.float16

    @property
    def settings(self) -> dict[str, Any]:
        return {"distill.top_k": self.k, "distill.temperature": self.temperature}

    def target_bytes(self) -> int:
        return 4 * self.k + self.dtype.itemsize * (self.k + 1)

    def compute_pack(self, model: CausalModel, rows: list[Example], sft: SftPack) -> list[Value]:
        found = model.reduce(sft.pack, sft.targets, Reduction(self._top)).split(sft.counts.tolist())
        k = self.k
        return [{"ids": x[:, :k].int(), "log_probs": x[:, k:].to(self.dtype)} for x in found]

    def reduction(self, taught: Sequence[Value], sft: SftPack, reverse: bool) -> Reduction:
        ids, log_probs = _joined(taught, sft, "ids", 1), _joined(taught, sft, "log_probs", 2)
        terms = partial(divergence_terms, temperature=self.temperature, reverse=reverse)
        return Reduction(terms, (ids.long(), log_probs, sft.pack.input_ids[sft.targets]))

    def kept_mass(self, reduction: Reduction) -> Tensor:
        return 1 - reduction.columns[1][:, -1].float().exp()

    def _top(self, logits: Tensor) -> Tensor:
        """float32 holds an id exactly."""
        ids, log_probs = top_tokens(logits[:, : self.vocabulary], self.k, self.temperature)
        return torch.cat([ids.float(), log_probs], 1)


class HeadInputs(Distributions):
    """`states` [targets, width], from which the teacher's head gives its whole distribution again.

    That head is read from the teacher's own files, and is all of it that a student's device holds.
    """

    name = "teacher_states"
    version = 1

    def __init__(
        self, processing: TextProcessing, method: Distill, dtype: str, teacher: Source
    ) -> None:
        super().__init__(processing, method, dtype)
        self._teacher, self._dtype = teacher, dtype
        self._heads: dict[torch.device, Callable[[Tensor], Tensor]] = {}

    @cached_property
    def width(self) -> int:
        model: Any = family_of(self._teacher).skeleton(self._teacher)
        return model.head.in_features

    def target_bytes(self) -> int:
        return self.width * getattr(torch, self._dtype).itemsize

    def compute_pack(self, model: CausalModel, rows: list[Example], sft: SftPack) -> list[Value]:
        found = model.reduce(sft.pack, sft.targets, Reduction(torch.clone, of_states=True))
        return [{"states": own} for own in found.split(sft.counts.tolist())]

    def reduction(self, taught: Sequence[Value], sft: SftPack, reverse: bool) -> Reduction:
        def terms(logits: Tensor, states: Tensor, targets: Tensor) -> Tensor:
            teacher = self._head(logits.device)(states)
            return exact_terms(logits, teacher, targets, self.temperature, reverse)

        states = _joined(taught, sft, "states", 0 if taught else self.width)
        columns = states.to(getattr(torch, self._dtype)), sft.pack.input_ids[sft.targets]
        return Reduction(terms, columns)

    def _head(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """It is first asked for in the empty step before training, so it disturbs no seed."""
        if device not in self._heads:
            model: Any = self.load(self._teacher, self._dtype, merge=True)
            head, size = model.head, self.vocabulary
            weight = read(head.table())[:size].to(device)
            bias = None if head.bias is None else read(head.bias)[:size].to(device)
            finish = head.finish
            self._heads[device] = lambda states: finish(functional.linear(states, weight, bias))
        return self._heads[device]


def _joined(taught: Sequence[Value], sft: SftPack, name: str, width: int) -> Tensor:
    """The student's row may have been cut sooner. `width` is for a filler."""
    parts = [own[name][:count] for own, count in zip(taught, sft.counts.tolist(), strict=False)]
    return torch.cat(parts) if parts else torch.zeros(0, width)


def tokens_in_use(processing: TextProcessing) -> int:
    """A head's rows beyond these are padding, which each size of a family has its own of."""
    return min(len(processing.tokenizer), processing.config.get_text_config().vocab_size)


def count_targets(rows: Examples) -> np.ndarray:
    counts = [np.zeros(0, int)]
    for flags in rows.table["target"].chunks:
        owners = pc.list_parent_indices(flags).filter(flags.flatten())
        counts.append(np.bincount(owners.to_numpy(), minlength=len(flags)))
    return np.concatenate(counts)[rows.positions]
