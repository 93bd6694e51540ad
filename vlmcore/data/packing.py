"""Sharing sequences out over ranks, and into packs that fit a token budget."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vlmcore.data.examples import Example

Groups = Sequence[str | None]
"""For each sequence, what it has in common with others, such as an image."""


def image_of(example: Example) -> str | None:
    return example["images"][0]["digest"] if example.get("images") else None


def pack(
    lengths: Sequence[int], budget: int, padded: bool = False, groups: Groups = ()
) -> list[list[int]]:
    """Indexes of `lengths`, in few packs. A sequence over the budget gets a pack of its own.

    A `padded` pack costs its longest sequence times its count, so it groups like lengths. The
    sequences of a group stay together, as far as they fit.
    """
    bundles = _bundles(lengths, groups, budget, padded)
    if not padded:
        return _unbundled(_first_fit(_sizes(bundles, lengths), budget), bundles)
    packs: list[list[int]] = []
    for bundle in sorted(bundles, key=lambda bundle: -lengths[bundle[0]]):
        if packs and lengths[packs[-1][0]] * (len(packs[-1]) + len(bundle)) <= budget:
            packs[-1] += bundle
        else:
            packs.append(bundle)
    return packs


def pack_for_ranks(
    lengths: Sequence[int], budget: int, ranks: int, padded: bool = False, groups: Groups = ()
) -> list[list[list[int]]]:
    """[rank][pack] -> indexes. All ranks get the same number of packs, so some may be empty."""
    # A group that took more than a rank's share would leave the others idle.
    bundles = _bundles(lengths, () if padded else groups, min(budget, -(-sum(lengths) // ranks)))
    sizes = _sizes(bundles, lengths)
    packs = pack(sizes, budget, padded)
    count = max(1, math.ceil(len(packs) / ranks)) * ranks
    packs += [[] for _ in range(count - len(packs))]

    def cost(indexes: list[int]) -> int:
        own = [sizes[index] for index in indexes]
        return max(own, default=0) * len(own) if padded else sum(own)

    # Sharded ranks wait for each other at every pack, so even packs beat full ones.
    even = _spread(sizes, count)
    if (not padded or count == ranks) and all(cost(p) <= budget or len(p) == 1 for p in even):
        packs = even
    packs = _unbundled(sorted(packs, key=cost, reverse=True), bundles)
    # Dealt back and forth, so that no rank gets the heaviest of every round.
    rounds = [packs[start : start + ranks] for start in range(0, count, ranks)]
    rounds[1::2] = [dealt[::-1] for dealt in rounds[1::2]]
    return [[dealt[rank] for dealt in rounds] for rank in range(ranks)]


def _bundles(
    lengths: Sequence[int], groups: Groups, budget: int, padded: bool = False
) -> list[list[int]]:
    """Sequences of one group that fit in a pack, longest first."""
    bundles: list[list[int]] = []
    newest: dict[str | int, list[int]] = {}
    for index in _longest_first(lengths):
        own = newest.get(group := (groups[index] if groups else None) or index, [])
        sizes = [lengths[member] for member in (*own, index)]
        if not own or (sizes[0] * len(sizes) if padded else sum(sizes)) > budget:
            newest[group] = own = []
            bundles.append(own)
        own.append(index)
    return bundles


def _sizes(bundles: list[list[int]], lengths: Sequence[int]) -> list[int]:
    return [sum(lengths[index] for index in bundle) for bundle in bundles]


def _unbundled(packs: list[list[int]], bundles: list[list[int]]) -> list[list[int]]:
    return [[index for bundle in own for index in bundles[bundle]] for own in packs]


def _first_fit(lengths: Sequence[int], budget: int) -> list[list[int]]:
    packs: list[list[int]] = []
    room: list[int] = []
    for index in _longest_first(lengths):
        chosen = next((i for i, free in enumerate(room) if free >= lengths[index]), len(packs))
        if chosen == len(packs):
            packs.append([])
            room.append(budget)
        packs[chosen].append(index)
        room[chosen] -= lengths[index]
    return packs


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
