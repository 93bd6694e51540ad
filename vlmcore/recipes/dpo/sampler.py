"""Drawing answers. Each depends on the seed, its prompt and its number, and on no other row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.hashing import seed_from
from vlmcore.models.generation import Decoder, Sampling
from vlmcore.models.packs import Pack
from vlmcore.models.stages import Inputs
from vlmcore.models.text_processing import TextProcessing
from vlmcore.recipes.dpo.replies import ReplyPack, log_probs, prompt_pack


class Answer(NamedTuple):
    text: str
    is_cut: bool
    ids: list[int]  # as they were drawn, with an end token unless it is cut


class Prompts(NamedTuple):
    keys: list[str]
    pack: Pack  # for the stock `generate`, it has a prompt once for each of its answers


@dataclass(frozen=True)
class Sampler:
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

    def prompts(
        self, rows: Sequence[Example], count: int, within: ReplyPack | None = None
    ) -> Prompts:
        """On the host, for `count` answers to each. A staged model's lie `within` their replies."""
        keys = [row["prompt_key"] for row in rows] or ["filler"]
        if not self.processing.route.general:
            return Prompts(keys, within.pack if within else prompt_pack(self.processing, rows))
        repeated = [row for row in rows for _ in range(count)]
        return Prompts(keys, prompt_pack(self.processing, repeated))

    def draw(
        self, model: Any, prompts: Prompts, count: int, inputs: Inputs | None = None
    ) -> list[list[Answer]]:
        """`inputs` begin with the prompts, if those are embedded already."""
        limit, stops, pack = self.max_new_tokens, self.processing.stop_ids, prompts.pack
        seeds = [seed_from(self.seed, key, n) for key in prompts.keys for n in range(count)]
        if model.route.general:
            drawn = model.answers(pack, limit, stops, Sampling(self.temperature), seeds)
        else:
            own_tokens = torch.arange(sum(pack.lengths), device=model.device)
            inputs = (inputs or model.embed(pack)).select(own_tokens)
            decoder = Decoder(model, stops, limit, Sampling(self.temperature))
            drawn = decoder.generate(decoder.read(inputs, pack.lengths), seeds)
        answers = list(map(self._answer, drawn))
        return [answers[start : start + count] for start in range(0, len(answers), count)]

    def _answer(self, drawn: list[int]) -> Answer:
        processing, limit = self.processing, self.max_new_tokens
        return Answer(
            processing.decode(drawn), len(drawn) == limit, as_reply(processing, drawn, limit)
        )

    def score_and_answer(
        self, model: Any, replies: ReplyPack, prompts: Prompts
    ) -> tuple[Tensor, list[Answer]]:
        """What evaluation needs of a pack. A staged model encodes each image once."""
        inputs = None if model.route.general else model.embed(replies.pack)
        answers = self.draw(model, prompts, 1, inputs)
        return log_probs(model, replies, inputs), [first for [first] in answers]


def as_reply(processing: TextProcessing, drawn: list[int], limit: int) -> list[int]:
    """An answer that has no stop token, as tokens to train on."""
    ids = [token for token in drawn if token not in processing.media_ids]  # no image is there
    return ids if len(drawn) == limit and ids else [*ids, processing.format.end_id]
