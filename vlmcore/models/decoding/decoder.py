"""The one decoder of staged models. A prompt is read once, however many answers it gets.

Batching is continuous: answers are written in slots, and a finished one's goes to the next.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.data.examples import Example
from vlmcore.data.packing import image_of, pack, packs_ahead
from vlmcore.data.prefixes import PrefixTree
from vlmcore.kernels import sampling
from vlmcore.kernels.cache import Cache
from vlmcore.kernels.sampling import draw, log_probs_and_entropy
from vlmcore.models.decoding.graphs import captured, runs_and_waits
from vlmcore.models.decoding.sampling import (
    GREEDY,
    Answer,
    NotFiniteError,
    Prompt,
    Sampling,
    are_finite,
    naming,
    uniforms,
)
from vlmcore.models.decoding.stages import Stages
from vlmcore.models.processing.packs import Inputs, PackedRows
from vlmcore.models.processing.text import TextProcessing

_STEPS_UNSEEN = 8  # that a GPU takes before the host waits to see which answers have ended
_CAPTURED_WIDTH = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prefill:
    """Prompts that the model has read. Any number of answers may start from each."""

    lengths: Sequence[int]
    cache: Cache
    states: Tensor  # [prompts, width], the last hidden state of each
    positions: Tensor  # [prompts, axes], of its last token


class AnswerRequest(NamedTuple):
    """One answer to write."""

    prompts: Prefill
    prompt: int
    seed: int
    limit: int  # in tokens


class Slots(SimpleNamespace):
    """Tensors with a row for each answer. A slice gives views of them."""

    def __getitem__(self, rows: slice | Tensor) -> "Slots":
        return Slots(**{name: own[rows] for name, own in vars(self).items()})

    def __setitem__(self, rows: Tensor, other: "Slots") -> None:
        for name, own in vars(self).items():
            own[rows] = getattr(other, name)


class Decoder:
    """What an answer's slot holds, and how it grows by a token.

    `step` changes tensors in place and reads none on the host, so a GPU can replay it. A recipe
    whose answers are not all text overrides `begin`, `logits`, `forced` and `fed`.
    """

    def __init__(
        self,
        model: Stages,
        stop_ids: Sequence[int],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        keeps_scores: bool = False,
    ) -> None:
        self.model, self.stop_ids, self.max_new_tokens = model, stop_ids, max_new_tokens
        self.sampling, self.keeps_scores = sampling, keeps_scores
        self._stops = torch.tensor(stop_ids, device=model.device)

    @torch.no_grad()
    def read(
        self, inputs: Inputs, lengths: Sequence[int], tree: PrefixTree | None = None
    ) -> Prefill:
        model, tree = self.model, tree or PrefixTree.flat(lengths)
        cache, places = Cache(lengths, model.device), model.places(tree, torch.arange(sum(lengths)))
        inputs, attention = model.arranged(inputs, tree)
        states = model.decode(inputs, cache.prefill(attention, places)).last
        ends = places[last_indexes(lengths, model.device)]
        return Prefill(lengths, cache, states[ends], inputs.positions.T[ends])

    def read_rows(self, rows: Sequence[Example], pack: PackedRows) -> Prefill:
        """`pack` holds their prompts."""
        return self.read(self.model.embed(pack), pack.lengths, pack.prefixes())

    def answer_groups(
        self, processing: TextProcessing, prompts: Sequence[Prompt], compute: Compute
    ) -> list[list[Answer]]:
        """Prompts are read a pack at a time, as slots come free."""
        rows = [prompt.row for prompt in prompts]
        lengths = [len(row["prompt_ids"]) for row in rows]
        packs = pack(lengths, int(compute.pack_tokens), groups=list(map(image_of, rows)))

        def requests() -> Iterator[AnswerRequest]:
            for indexes, collated in packs_ahead(rows, packs, processing.prompts):
                read = self.read_rows([rows[index] for index in indexes], collated)
                for place, index in enumerate(indexes):
                    _, seeds, limit = prompts[index]
                    yield from (AnswerRequest(read, place, seed, limit) for seed in seeds)

        order = [index for indexes in packs for index in indexes for _ in prompts[index].seeds]
        with naming([rows[index] for index in order]):
            answers = self.answer(
                requests(), min(compute.answers_at_once, len(order)), max(lengths)
            )
        groups = [list[Answer]() for _ in prompts]
        for index, answer in zip(order, answers, strict=True):
            groups[index].append(answer)
        return groups

    def generate(
        self, prompts: Prefill, seeds: Sequence[int] = (), slots: int | None = None
    ) -> list[list[int]]:
        """Answers without their stop tokens: as many to each prompt as `seeds` has for it."""
        seeds = seeds or self.sampling.seeds(len(prompts.lengths))
        each, limit = len(seeds) // len(prompts.lengths), self.max_new_tokens
        requests = [AnswerRequest(prompts, n // each, seed, limit) for n, seed in enumerate(seeds)]
        answers = self.answer(
            requests, min(len(requests), slots or len(requests)), max(prompts.lengths)
        )
        return [ids[:-1] if ids[-1] in self.stop_ids else ids for ids, *_ in answers]

    @torch.no_grad()
    def answer(
        self, requests: Iterable[AnswerRequest], slots: int, longest_prompt: int
    ) -> list[Answer]:
        answers = Scheduler(self, slots, longest_prompt + self.max_new_tokens).answer(requests)
        for number, answer in enumerate(answers):
            if not answer.is_finite:
                raise NotFiniteError(number)
        return answers

    def begin(self, requests: Sequence[AnswerRequest], rows: Tensor, capacity: int) -> Slots:
        """Slots for these requests, whose prompts are those `rows` of one `Prefill`."""
        # An answer that has ended goes on writing to the column after its last.
        prompts, columns, device = requests[0].prompts, self.max_new_tokens + 1, self.model.device
        counts = torch.tensor(
            [(prompts.lengths[request.prompt], request.limit) for request in requests]
        )
        cached, limit = counts.to(device, non_blocking=True).T
        slots = Slots(states=prompts.states[rows], positions=prompts.positions[rows])
        slots.cached, slots.limit = cached, limit
        slots.token, slots.written = torch.zeros_like(rows), torch.zeros_like(rows)
        slots.done = torch.zeros_like(rows, dtype=torch.bool)
        slots.is_finite = ~slots.done
        slots.tokens = rows.new_zeros(len(requests), columns)
        if self.sampling.temperature:
            slots.uniform = uniforms((x.seed for x in requests), columns).to(
                device, non_blocking=True
            )
        if constraint := self.sampling.constraint:
            slots.number = torch.tensor(constraint.begin(len(requests))).to(device)
        if self.keeps_scores:
            slots.scores = torch.zeros(len(requests), columns, 2, device=device)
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
        (temperature, _, top_p, constraint), logits = self.sampling, self.logits(slots)
        if constraint:  # which lives on the host, so each such step waits for the device
            numbers = slots.number.where(~slots.done, -1).tolist()
            logits = constraint.masked(logits, writing := [None if n < 0 else n for n in numbers])
        place = torch.arange(len(logits), device=logits.device), slots.written
        if temperature:
            token = draw(logits, slots.uniform[place], temperature, top_p)
        else:
            token = logits.argmax(-1)
        slots.token.copy_(token := self.forced(slots, token))
        slots.tokens[place] = token
        if constraint:
            constraint.advance(token, writing)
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


@dataclass
class _Writing:
    number: int  # of its request
    cached: int  # tokens, or more if it has ended unseen


class Scheduler:
    """Keeps the answers that are being written in the first slots, so that a step takes views."""

    _slots: Slots

    def __init__(self, decoder: "Decoder", slots: int, capacity: int) -> None:
        self._decoder, self._count, self._capacity = decoder, slots, capacity
        self._device = decoder.model.device
        self._cache = Cache([capacity] * slots, self._device)
        self._writing: dict[int, _Writing] = {}  # by slot
        self._replays: dict[tuple[int, int], Callable[[], None] | None] = {}

    def answer(self, requests: Iterable[AnswerRequest]) -> list["Answer"]:
        """`requests` is read only as slots come free, so it may read its prompts as it goes."""
        if self._decoder.model.in_lockstep:
            return self._in_lockstep(list(requests))
        waiting, answers = enumerate(requests), dict[int, "Answer"]()
        while True:
            answers |= self._collect()
            free = [slot for slot in range(self._count) if slot not in self._writing]
            if admitted := list(islice(waiting, len(free))):
                self._admit(admitted, free)
            elif not self._writing:
                return [answers[number] for number in range(len(answers))]
            else:
                self._close_up(free)
                for _ in range(1 if sampling.picks_rows(self._device) else _STEPS_UNSEEN):
                    self._step()

    def _in_lockstep(self, requests: list[AnswerRequest]) -> list["Answer"]:
        """Sharded ranks call the model equally often, so all answers take every step together."""
        assert (
            len(requests) == self._count and len({id(request.prompts) for request in requests}) == 1
        )
        self._admit(list(enumerate(requests)), list(range(self._count)))
        for _ in range(self._decoder.max_new_tokens - 1):
            self._step()
        return self._decoder.answers_in(self._slots)

    def _collect(self) -> dict[int, "Answer"]:
        done = self._slots.done.tolist() if self._writing else []
        if not (ended := [slot for slot in self._writing if done[slot]]):
            return {}
        answers = self._decoder.answers_in(self._slots[self._indexes(ended)])
        return {self._writing.pop(x).number: own for x, own in zip(ended, answers, strict=True)}

    def _admit(self, numbered: list[tuple[int, AnswerRequest]], free: list[int]) -> None:
        placed = zip(free, numbered, strict=False)
        for _, alike in groupby(placed, lambda own: id(own[1][1].prompts)):
            slots, requests = [], []
            for slot, (number, request) in alike:
                self._writing[slot] = _Writing(number, request.prompts.lengths[request.prompt])
                slots.append(slot)
                requests.append(request)
            places, rows = (
                self._indexes(slots),
                self._indexes([request.prompt for request in requests]),
            )
            self._decoder.choose(fresh := self._decoder.begin(requests, rows, self._capacity))
            if not hasattr(self, "_slots"):
                self._slots = fresh[self._indexes([0] * self._count)]
                self._slots.done.fill_(True)
            self._slots[places] = fresh
            self._cache.take(places, requests[0].prompts.cache, rows)

    def _close_up(self, free: list[int]) -> None:
        late = [slot for slot in self._writing if slot >= len(self._writing)]
        if late:
            old, new = self._indexes(late), self._indexes(free[: len(late)])
            self._slots[new] = self._slots[old]
            self._slots.done[old] = True
            self._cache.take(new, self._cache, old)
            self._writing |= {to: self._writing.pop(x) for x, to in zip(late, free, strict=False)}

    def _step(self) -> None:
        for own in self._writing.values():
            own.cached += 1
        rows, width = len(self._writing), max(own.cached for own in self._writing.values())
        is_captured = self._decoder.model.cuda_graphs and not self._decoder.sampling.constraint
        if is_captured:  # which needs few shapes
            rows, width = 1 << (rows - 1).bit_length(), width + -width % _CAPTURED_WIDTH
        shape = min(rows, self._count), min(width, self._capacity)
        step = partial(self._decoder.step, self._slots[: shape[0]], self._cache, shape[1])
        if not is_captured:
            step()
        elif shape in self._replays:
            replay = self._replays[shape] = self._replays[shape] or captured(step)
            replay()
        else:
            self._replays[shape] = None
            if runs_and_waits(step):  # it also sets up the libraries, as a capture may not
                log.warning("this model's step waits for the GPU, so it cannot be a CUDA graph")
                self._decoder.model.cuda_graphs = False

    def _indexes(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers).to(self._device, non_blocking=True)
