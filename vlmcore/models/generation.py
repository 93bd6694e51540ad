"""The one decoder of staged models. A prompt is read once, however many answers it gets."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlmcore.errors import RowError
from vlmcore.kernels.cache import Cache
from vlmcore.kernels.masks import splitmix_keys
from vlmcore.kernels.sampling import draw, log_probs_and_entropy
from vlmcore.models.slots import Ask, Prompts, Scheduler, Slots
from vlmcore.models.stages import Inputs

if TYPE_CHECKING:
    from vlmcore.models.text import TextModel

ROWS_AT_ONCE = 64  # each takes a cache as long as the longest


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    top_p: float = 1.0

    def seeds(self, rows: int) -> range:
        return range(self.seed, self.seed + rows)


GREEDY = Sampling()


class NotFiniteError(RowError):
    """`number` says which of the answers that were asked for."""

    def __init__(self, number: int) -> None:
        super().__init__("the model's answer is not finite: its logits hold NaN or infinity")
        self.number = number


def are_finite(logits: Tensor) -> Tensor:
    """[rows, vocabulary] -> [rows]. Minus infinity only rules a token out."""
    return logits.amax(-1).isfinite()


def uniforms(seeds: Iterable[int], count: int) -> Tensor:
    """[seeds, count] in float64: for each answer, the numbers that choose its tokens."""
    return torch.from_numpy((np.stack([splitmix_keys(x, count) for x in seeds]) >> 11) / 2**53)


class Answer(NamedTuple):
    ids: list[int]  # with its stop token, unless it was cut
    scores: Tensor | None = None  # [tokens, 2]: the log-probability and the entropy
    latents: Tensor | None = None  # [latents, width] that were fed in place of tokens
    is_finite: bool = True


class Decoder:
    """What an answer's slot holds, and how it grows by a token.

    `step` changes tensors in place and reads none on the host, so a GPU can replay it. A recipe
    whose answers are not all text overrides `begin`, `logits`, `forced` and `fed`.
    """

    def __init__(
        self,
        model: "TextModel",
        stop_ids: Sequence[int],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        keeps_scores: bool = False,
    ) -> None:
        self.model, self.stop_ids, self.max_new_tokens = model, stop_ids, max_new_tokens
        self.sampling, self.keeps_scores = sampling, keeps_scores
        self._stops = torch.tensor(stop_ids, device=model.device)

    @torch.no_grad()
    def read(self, inputs: Inputs, lengths: Sequence[int]) -> Prompts:
        cache, ends = Cache(lengths, self.model.device), last_indexes(lengths, self.model.device)
        states = self.model.decode(inputs, cache.prefill(self.model.causal(lengths))).last
        return Prompts(lengths, cache, states[ends], inputs.positions.T[ends])

    def generate(
        self, prompts: Prompts, seeds: Sequence[int] = (), slots: int | None = None
    ) -> list[list[int]]:
        """Answers without their stop tokens: as many to each prompt as `seeds` has for it."""
        seeds = seeds or self.sampling.seeds(len(prompts.lengths))
        each, limit = len(seeds) // len(prompts.lengths), self.max_new_tokens
        asks = [Ask(prompts, n // each, seed, limit) for n, seed in enumerate(seeds)]
        answers = self.answer(asks, min(len(asks), slots or len(asks)), max(prompts.lengths))
        return [ids[:-1] if ids[-1] in self.stop_ids else ids for ids, *_ in answers]

    @torch.no_grad()
    def answer(self, asks: Iterable[Ask], slots: int, longest_prompt: int) -> list[Answer]:
        answers = Scheduler(self, slots, longest_prompt + self.max_new_tokens).answer(asks)
        for number, answer in enumerate(answers):
            if not answer.is_finite:
                raise NotFiniteError(number)
        return answers

    def begin(self, asks: Sequence[Ask], rows: Tensor, capacity: int) -> Slots:
        """Slots for these asks, whose prompts are those `rows` of one `Prompts`."""
        # An answer that has ended goes on writing to the column after its last.
        prompts, columns, device = asks[0].prompts, self.max_new_tokens + 1, self.model.device
        counts = torch.tensor([(prompts.lengths[ask.prompt], ask.limit) for ask in asks])
        cached, limit = counts.to(device, non_blocking=True).T
        slots = Slots(states=prompts.states[rows], positions=prompts.positions[rows])
        slots.cached, slots.limit = cached, limit
        slots.token, slots.written = torch.zeros_like(rows), torch.zeros_like(rows)
        slots.done = torch.zeros_like(rows, dtype=torch.bool)
        slots.is_finite = ~slots.done
        slots.tokens = rows.new_zeros(len(asks), columns)
        if self.sampling.temperature:
            slots.uniform = uniforms((x.seed for x in asks), columns).to(device, non_blocking=True)
        if self.keeps_scores:
            slots.scores = torch.zeros(len(asks), columns, 2, device=device)
        return slots

    def step(self, slots: Slots, cache: Cache, width: int) -> None:
        """Feed each slot its last token, and choose the next. None has more than `width`."""
        model = self.model
        embeds, hidden = self.fed(slots, model.network.get_input_embeddings()(slots.token))
        # A prompt ends on text, so each rotary axis counts on from its last token.
        slots.positions.add_(1).clamp_(max=model.last_position)
        attention = cache.step(slots.cached, width, hidden)
        slots.states.copy_(model.decode(Inputs(embeds, slots.positions.T), attention).last)
        slots.cached.add_(~slots.done)
        self.choose(slots)

    def choose(self, slots: Slots) -> None:
        (temperature, _, top_p), logits = self.sampling, self.logits(slots)
        place = torch.arange(len(logits), device=logits.device), slots.written
        if temperature:
            token = draw(logits, slots.uniform[place], temperature, top_p)
        else:
            token = logits.argmax(-1)
        slots.token.copy_(token := self.forced(slots, token))
        slots.tokens[place] = token
        if self.keeps_scores:
            slots.scores[place] = log_probs_and_entropy(logits, token, temperature or 1)
        slots.written.add_(~slots.done)
        slots.is_finite.logical_and_(slots.done | are_finite(logits))
        is_stop = (token[:, None] == self._stops).any(1)
        slots.done.logical_or_(is_stop | (slots.written >= slots.limit) | ~slots.is_finite)

    def answers_in(self, slots: Slots) -> list[Answer]:
        tokens, scores = slots.tokens.tolist(), slots.scores.cpu() if self.keeps_scores else None
        counts, finite = slots.written.tolist(), slots.is_finite.tolist()
        return [
            Answer(
                tokens[n][:count], None if scores is None else scores[n, :count], None, finite[n]
            )
            for n, count in enumerate(counts)
        ]

    def logits(self, slots: Slots) -> Tensor:
        return self.model.head.finish(self.model.head(slots.states))

    def forced(self, slots: Slots, tokens: Tensor) -> Tensor:
        """The tokens to go on with, given those that the model chose."""
        return tokens

    def fed(self, slots: Slots, embeds: Tensor) -> tuple[Tensor, Tensor | None]:
        """The inputs for the last tokens, and [slots, capacity] marks on what they may not see."""
        return embeds, None


def last_indexes(lengths: Sequence[int], device: torch.device) -> Tensor:
    return (torch.tensor(lengths).cumsum(0) - 1).to(device, non_blocking=True)
