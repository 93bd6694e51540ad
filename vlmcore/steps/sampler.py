"""Drawing answers. Each depends on the seed, its prompt and its number, and on no other row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.hashing import seed_from
from vlmcore.models.causal import CausalModel
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.processing.packs import Pack, ReplyPack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.computation import Generation


class SampledAnswer(NamedTuple):
    """An answer as text, and as tokens to train on."""

    text: str
    is_cut: bool
    ids: list[int]  # as they were drawn, with an end token unless it is cut


@dataclass(frozen=True)
class Sampler:
    """The settings under which a frozen model's answers are drawn."""

    processing: TextProcessing
    temperature: float  # 0 is greedy
    max_new_tokens: int
    seed: int
    section: str  # of the config that these come from

    @property
    def settings(self) -> dict[str, float]:
        own = {"temperature": self.temperature, "max_new_tokens": self.max_new_tokens}
        seed = {"seed": self.seed} if self.temperature else {}
        return seed | {f"{self.section}.{name}": value for name, value in own.items()}

    def draw(
        self, model: CausalModel, rows: Sequence[Example], prompts: Pack, count: int
    ) -> list[list[SampledAnswer]]:
        """`prompts` are the rows', for `count` answers to each. No rows stand for a filler."""
        limit, stops = self.max_new_tokens, self.processing.stop_ids
        keys = [row["prompt_key"] for row in rows] or ["filler"]
        seeds = [seed_from(self.seed, key, n) for key in keys for n in range(count)]
        drawn = model.answers(prompts, limit, stops, Sampling(self.temperature), seeds)
        answers = list(map(self._answer, drawn))
        return [answers[start : start + count] for start in range(0, len(answers), count)]

    def score_and_answer(
        self, model: CausalModel, rows: Sequence[Example], replies: ReplyPack
    ) -> tuple[Tensor, list[SampledAnswer]]:
        """What evaluation needs of a pack."""
        replies = replace(replies, pack=model.embedded(replies.pack))
        answers = self.draw(model, rows, self.processing.prompts(rows, within=replies.pack), 1)
        return model.reply_log_probs(replies), [first for [first] in answers]

    def _answer(self, drawn: list[int]) -> SampledAnswer:
        text, limit = self.processing.decode(drawn), self.max_new_tokens
        return SampledAnswer(text, len(drawn) == limit, self.processing.as_reply(drawn, limit))


class Generating(Generation):
    """A table whose values a sampler draws."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    @property
    def settings(self) -> dict[str, Any]:
        return self.sampler.settings
