"""Sampling groups of answers, and the log-probability of each token of such answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any

from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.data.examples import Example, origin
from vlmcore.data.packing import pack
from vlmcore.errors import RowError
from vlmcore.kernels.reduction import Reduction
from vlmcore.kernels.sampling import log_probs_and_entropy, tempered_log_probs
from vlmcore.models.base import Model
from vlmcore.models.generation import GREEDY, Answer, Decoder, NotFiniteError, Sampling
from vlmcore.models.slots import Ask, Prompts
from vlmcore.models.text_processing import TextProcessing
from vlmcore.precompute.computation import packs_ahead
from vlmcore.recipes.dpo.replies import ReplyPack, at_tokens, prompt_pack
from vlmcore.recipes.dpo.sampler import as_reply
from vlmcore.recipes.grpo.config import Grpo


@dataclass
class Sample:
    """One answer. Its log-probabilities are of the tokens that the model chose."""

    text: str
    ids: list[int]  # with an end token, unless it is cut
    is_cut: bool
    entropy: float = 0.0  # a token, on average
    sampled: list[float] = field(default_factory=list)
    reference: list[float] = field(default_factory=list)
    latents: Tensor | None = None  # Monet's, [latents, width], after any of its prompt


@dataclass(frozen=True)
class Rollouts:
    """A chunk is a row with some of its `samples`, and the `tokens` that they take together."""

    processing: TextProcessing
    method: Grpo
    max_length: int

    @property
    def settings(self) -> dict[str, Any]:
        """Besides the method's."""
        return {"max_length": self.max_length}

    def most_bytes(self) -> int:
        """Of one stored answer: its text, its ids and two log-probabilities a token."""
        return 256 + 16 * self.method.max_new_tokens

    def adapt(self, model: Model) -> None:
        """As `Objective.adapt`."""

    def asked(self, row: Example) -> Example:
        """The row with its `prompt_ids`, and the `images` in them."""
        return row

    def figures(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {
            "answer_tokens": sum(len(own.ids) for own in samples) / len(samples),
            "cut_share": sum(own.is_cut for own in samples) / len(samples),
        }

    def draw(
        self, model: Any, rows: Sequence[Example], seeds: Sequence[Sequence[int]], compute: Compute
    ) -> list[list[Sample]]:
        """An answer for each of a row's seeds, or without seeds its greedy one."""
        method = self.method
        sampling = Sampling(method.temperature, top_p=method.top_p) if seeds else GREEDY
        seeds = seeds or [[0]] * len(rows)
        if not rows:
            return []
        draw = self._by_stock_model if model.route.general else self._by_decoder
        groups = [_shared(own) for own in draw(model, rows, seeds, sampling, compute)]
        if model.route.general and sampling.temperature:  # `generate` keeps all logits or none
            scoring = partial(self._reduced, log_probs_and_entropy)
            for sample, scores in self._each(scoring, model, rows, groups, compute):
                sample.sampled, sample.entropy = scores[:, 0].tolist(), scores[:, 1].mean().item()
        return groups

    def add_reference(
        self, model: Any, rows: Sequence[Example], groups: list[list[Sample]], compute: Compute
    ) -> None:
        for sample, found in self._each(self.log_probs, model, rows, groups, compute):
            sample.reference = found.tolist()

    def chunks(self, row: Example, samples: Sequence[Sample], pack_tokens: int) -> list[Example]:
        """Each distinct answer once. Those of one chunk share its prompt."""
        distinct, prompt = [*{tuple(x.ids): x for x in samples}.values()], len(row["prompt_ids"])
        room = 0 if self.processing.route.general else pack_tokens - prompt
        chosen = [[distinct[n] for n in own] for own in pack([len(x.ids) for x in distinct], room)]
        return [
            row | {"samples": own, "tokens": prompt + sum(len(x.ids) for x in own)}
            for own in chosen
        ]

    def collate(self, chunks: Sequence[Example]) -> Any:
        answers = ([sample.ids for sample in chunk["samples"]] for chunk in chunks)
        rows = [chunk | {"answer_ids": own} for chunk, own in zip(chunks, answers, strict=True)]
        return ReplyPack.of(self.processing, rows, targets=False)

    def log_probs(self, model: Any, collated: Any) -> Tensor:
        """[chosen tokens], of all the pack's answers end to end."""
        return self._reduced(tempered_log_probs, model, collated)[:, 0]

    def chosen_count(self, ids: Sequence[int]) -> int:
        return len(ids)

    def decoder(self, model: Any, sampling: Sampling) -> Decoder:
        stops, limit = self.processing.stop_ids, self.method.max_new_tokens
        return Decoder(model, stops, limit, sampling, keeps_scores=True)

    def read(self, decoder: Any, rows: Sequence[Example], prompts: Any) -> Prompts:
        return decoder.read(decoder.model.embed(prompts), prompts.lengths)

    def sample(self, answer: Answer) -> Sample:
        assert answer.scores is not None
        ids, (log_probs, entropy) = answer.ids, answer.scores.T
        text, is_cut = self.processing.decode(ids), ids[-1] not in self.processing.stop_ids
        return Sample(text, ids, is_cut, entropy.mean().item(), log_probs.tolist())

    def _limit(self, row: Example) -> int:
        return max(1, min(self.method.max_new_tokens, self.max_length - len(row["prompt_ids"])))

    def _by_decoder(
        self, model: Any, rows: Any, seeds: Any, sampling: Sampling, compute: Compute
    ) -> list[list[Sample]]:
        lengths, decoder = [len(row["prompt_ids"]) for row in rows], self.decoder(model, sampling)
        packs = pack(lengths, int(compute.pack_tokens))

        def asks() -> Iterator[Ask]:
            for indexes, own in packs_ahead(rows, packs, partial(prompt_pack, self.processing)):
                prompts = self.read(decoder, [rows[index] for index in indexes], own)
                for place, index in enumerate(indexes):
                    limit = self._limit(rows[index])
                    yield from (Ask(prompts, place, seed, limit) for seed in seeds[index])

        slots = min(compute.answers_at_once, sum(map(len, seeds)))
        with _naming([rows[n] for indexes in packs for n in indexes for _ in seeds[n]]):
            samples = map(self.sample, decoder.answer(asks(), slots, max(lengths)))
        found = {n: list(islice(samples, len(seeds[n]))) for indexes in packs for n in indexes}
        return [found[index] for index in range(len(rows))]

    def _by_stock_model(
        self, model: Any, rows: Any, seeds: Any, sampling: Sampling, compute: Compute
    ) -> list[list[Sample]]:
        """Prompts of like length go together. `generate` has one limit for its batch."""
        processing, groups = self.processing, [list[Sample]() for _ in rows]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]["prompt_ids"]))
        for limit, alike in groupby(order, lambda index: self._limit(rows[index])):
            waiting = ((index, seed) for index in alike for seed in seeds[index])
            while batch := list(islice(waiting, compute.answers_at_once)):
                asked, own = [rows[index] for index, _ in batch], [seed for _, seed in batch]
                with _naming(asked):
                    prompts = prompt_pack(processing, asked)
                    answers = model.answers(prompts, limit, processing.stop_ids, sampling, own)
                for (index, _), ids in zip(batch, answers, strict=True):
                    reply = as_reply(processing, ids, limit)
                    groups[index].append(Sample(processing.decode(ids), reply, len(ids) == limit))
        return groups

    def _reduced(self, function: Callable[..., Tensor], model: Any, replies: ReplyPack) -> Tensor:
        tempered = partial(function, temperature=self.method.temperature)
        return at_tokens(model, replies, Reduction(tempered, (replies.tokens,)))

    def _each(
        self,
        function: Callable[[Any, Any], Tensor],
        model: Any,
        rows: Sequence[Example],
        groups: Iterable[list[Sample]],
        compute: Compute,
    ) -> Iterator[tuple[Sample, Tensor]]:
        """Each distinct answer, with its tokens' part of what `function` finds in its pack."""
        budget = int(compute.pack_tokens)
        chunks = [x for own in zip(rows, groups, strict=True) for x in self.chunks(*own, budget)]
        packs = pack([chunk["tokens"] for chunk in chunks], budget, model.padded)
        for indexes, collated in packs_ahead(chunks, packs, self.collate):
            samples = [sample for index in indexes for sample in chunks[index]["samples"]]
            found = function(model, collated).cpu()
            counts = [self.chosen_count(sample.ids) for sample in samples]
            yield from zip(samples, found.split(counts), strict=True)


@contextmanager
def _naming(rows: Sequence[Example]) -> Iterator[None]:
    """`rows` has each answer's."""
    try:
        yield
    except NotFiniteError as error:
        raise RowError(f"{origin(rows[error.number])}: {error}") from None


def _shared(samples: list[Sample]) -> list[Sample]:
    """Equal answers as one object, so that they are scored once."""
    first: dict[tuple[int, ...], Sample] = {}
    return [first.setdefault(tuple(sample.ids), sample) for sample in samples]
