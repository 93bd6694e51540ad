"""Continuous batching: answers are written in slots, and a finished one's goes to the next."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from vlmcore.kernels import sampling
from vlmcore.kernels.cache import Cache

if TYPE_CHECKING:
    from vlmcore.models.generation import Answer, Decoder

_STEPS_UNSEEN = 8  # that a GPU takes before the host waits to see which answers have ended
_CAPTURED_WIDTH = 256


@dataclass(frozen=True)
class Prompts:
    """Prompts that the model has read. Any number of answers may start from each."""

    lengths: Sequence[int]
    cache: Cache
    states: Tensor  # [prompts, width], the last hidden state of each
    positions: Tensor  # [prompts, axes], of its last token


class Ask(NamedTuple):
    """One answer to write."""

    prompts: Prompts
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


@dataclass
class _Writing:
    number: int  # of its ask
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

    def answer(self, asks: Iterable[Ask]) -> list["Answer"]:
        """`asks` is read only as slots come free, so it may read its prompts as it goes."""
        if self._decoder.model.in_lockstep:
            return self._in_lockstep(list(asks))
        waiting, answers = enumerate(asks), dict[int, "Answer"]()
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

    def _in_lockstep(self, asks: list[Ask]) -> list["Answer"]:
        """Sharded ranks call the model equally often, so all answers take every step together."""
        assert len(asks) == self._count and len({id(ask.prompts) for ask in asks}) == 1
        self._admit(list(enumerate(asks)), list(range(self._count)))
        for _ in range(self._decoder.max_new_tokens - 1):
            self._step()
        return self._decoder.answers_in(self._slots)

    def _collect(self) -> dict[int, "Answer"]:
        done = self._slots.done.tolist() if self._writing else []
        if not (ended := [slot for slot in self._writing if done[slot]]):
            return {}
        answers = self._decoder.answers_in(self._slots[self._indexes(ended)])
        return {self._writing.pop(x).number: own for x, own in zip(ended, answers, strict=True)}

    def _admit(self, numbered: list[tuple[int, Ask]], free: list[int]) -> None:
        placed = zip(free, numbered, strict=False)
        for _, alike in groupby(placed, lambda own: id(own[1][1].prompts)):
            slots, asks = [], []
            for slot, (number, ask) in alike:
                self._writing[slot] = _Writing(number, ask.prompts.lengths[ask.prompt])
                slots.append(slot)
                asks.append(ask)
            places, rows = self._indexes(slots), self._indexes([ask.prompt for ask in asks])
            self._decoder.choose(fresh := self._decoder.begin(asks, rows, self._capacity))
            if not hasattr(self, "_slots"):
                self._slots = fresh[self._indexes([0] * self._count)]
                self._slots.done.fill_(True)
            self._slots[places] = fresh
            self._cache.take(places, asks[0].prompts.cache, rows)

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
        if is_captured := self._decoder.model.cuda_graphs:  # which needs few shapes
            rows, width = 1 << (rows - 1).bit_length(), width + -width % _CAPTURED_WIDTH
        shape = min(rows, self._count), min(width, self._capacity)
        step = partial(self._decoder.step, self._slots[: shape[0]], self._cache, shape[1])
        if not (is_captured and shape in self._replays):
            self._replays[shape] = None
            step()  # which also sets up the libraries, as a capture may not
        else:
            replay = self._replays[shape] = self._replays[shape] or captured(step)
            replay()

    def _indexes(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers).to(self._device, non_blocking=True)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """What `step` asks of the GPU, as one launch. Nothing runs until that is called."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a loader's thread goes on
        step()
    return graph.replay
