"""Sharing sequences out over ranks, and into packs that fit a token budget."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vlmcore.data.examples import Example


def pack(lengths: Sequence[int], budget: int, padded: bool = False) -> list[list[int]]:
    """Indexes of `lengths`, in few packs. A sequence over the budget gets a pack of its own.

    A `padded` pack costs its longest sequence times its count, so it groups like lengths.
    """
    packs: list[list[int]] = []
    room: list[int] = []
    for index in _longest_first(lengths):
        if padded:
            fits = packs and lengths[packs[-1][0]] * (len(packs[-1]) + 1) <= budget
            chosen = len(packs) - 1 if fits else None
        else:
            chosen = next((i for i, free in enumerate(room) if free >= lengths[index]), None)
        if chosen is None:
            packs.append([index])
            room.append(budget - lengths[index])
        else:
            packs[chosen].append(index)
            room[chosen] -= lengths[index]
    return packs


def pack_for_ranks(
    lengths: Sequence[int], budget: int, ranks: int, padded: bool = False
) -> list[list[list[int]]]:
    """[rank][pack] -> indexes. All ranks get the same number of packs, so some may be empty."""
    packs = pack(lengths, budget, padded)
    count = max(1, math.ceil(len(packs) / ranks)) * ranks
    packs += [[] for _ in range(count - len(packs))]

    def cost(indexes: list[int]) -> int:
        sizes = [lengths[index] for index in indexes]
        return max(sizes, default=0) * len(sizes) if padded else sum(sizes)

    # Sharded ranks wait for each other at every pack, so even packs beat full ones.
    even = _spread(lengths, count)
    if (not padded or count == ranks) and all(cost(p) <= budget or len(p) == 1 for p in even):
        packs = even
    packs.sort(key=cost, reverse=True)
    # Dealt back and forth, so that no rank gets the heaviest of every round.
    rounds = [packs[start : start + ranks] for start in range(0, count, ranks)]
    rounds[1::2] = [dealt[::-1] for dealt in rounds[1::2]]
    return [[dealt[rank] for dealt in rounds] for rank in range(ranks)]


def _spread(lengths: Sequence[int], count: int) -> list[list[int]]:
    packs: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for index in _longest_first(lengths):
        load, lightest = loads[0]
        packs[lightest].append(index)
        heapq.heapreplace(loads, (load + lengths[index], lightest))
    return packs


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def packs_ahead(
    examples: Sequence[Example], packs: list[list[int]], collate: Callable[[list[Example]], Any]
) -> Iterator[tuple[list[int], Any]]:
    """Each pack's indexes and inputs. A thread decodes the next one's images meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        futures = (thread.submit(collate, [examples[i] for i in indexes]) for indexes in packs)
        following = next(futures, None)
        for indexes in packs:
            assert following
            collated, following = following.result(), next(futures, None)
            yield indexes, collated
