"""Sampling groups of answers, and the log-probability of each token of such answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.config.methods import Grpo
from vlmcore.data.examples import Example
from vlmcore.data.packing import pack, packs_ahead
from vlmcore.kernels.reduction import Reduction
from vlmcore.kernels.sampling import log_probs_and_entropy, tempered_log_probs
from vlmcore.models.base import Model
from vlmcore.models.decoding.sampling import GREEDY, Answer, Prompt, Sampling
from vlmcore.models.processing.packs import ReplyPack
from vlmcore.models.processing.text import TextProcessing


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
        prompts = [Prompt(row, own, self._limit(row)) for row, own in zip(rows, seeds, strict=True)]
        answers = self.answer_groups(model, prompts, sampling, compute)
        groups = [_shared([*map(self.sample, group)]) for group in answers]
        if sampling.temperature and answers[0][0].scores is None:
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
        room = self.processing.reply_room(prompt, pack_tokens)
        chosen = [[distinct[n] for n in own] for own in pack([len(x.ids) for x in distinct], room)]
        return [
            row | {"samples": own, "tokens": prompt + sum(len(x.ids) for x in own)}
            for own in chosen
        ]

    def collate(self, chunks: Sequence[Example]) -> Any:
        answers = ([sample.ids for sample in chunk["samples"]] for chunk in chunks)
        rows = [chunk | {"answer_ids": own} for chunk, own in zip(chunks, answers, strict=True)]
        return self.processing.replies(rows, targets=False)

    def log_probs(self, model: Any, collated: Any) -> Tensor:
        """[chosen tokens], of all the pack's answers end to end."""
        return self._reduced(tempered_log_probs, model, collated)[:, 0]

    def chosen_count(self, ids: Sequence[int]) -> int:
        return len(ids)

    def answer_groups(
        self, model: Any, prompts: Sequence[Prompt], sampling: Sampling, compute: Compute
    ) -> list[list[Answer]]:
        return model.answer_groups(self.processing, prompts, sampling, compute)

    def sample(self, answer: Answer) -> Sample:
        ids, is_cut = answer.ids, answer.ids[-1] not in self.processing.stop_ids
        found = Sample(self.processing.decode(ids if is_cut else ids[:-1]), ids, is_cut)
        if answer.scores is not None:
            log_probs, entropy = answer.scores.T
            found.sampled, found.entropy = log_probs.tolist(), entropy.mean().item()
        return found

    def _limit(self, row: Example) -> int:
        return max(1, min(self.method.max_new_tokens, self.max_length - len(row["prompt_ids"])))

    def _reduced(self, function: Callable[..., Tensor], model: Any, replies: ReplyPack) -> Tensor:
        tempered = partial(function, temperature=self.method.temperature)
        return model.reduce_replies(replies, Reduction(tempered, (replies.tokens,)))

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


def _shared(samples: list[Sample]) -> list[Sample]:
    """Equal answers as one object, so that they are scored once."""
    first: dict[tuple[int, ...], Sample] = {}
    return [first.setdefault(tuple(sample.ids), sample) for sample in samples]
