"""What held-out rows have in common with training rows, and with each other.

Two rows are the same if their prompts and pictures are. Where the completion is what is judged,
or all rows have one prompt, their completions must be the same too.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc

from vlmcore.data.examples import Examples, origin
from vlmcore.data.likeness import SIDE, lookalikes, same_pictures
from vlmcore.data.pixels import decode
from vlmcore.data.splitting import flattened
from vlmcore.data.stored_files import content_of

_NO_IMAGES = pa.list_(pa.struct([("digest", pa.string())]))
_OTHER = -1  # the number of a picture that no held-out row has


@dataclass(frozen=True)
class Overlap:
    """A value for each held-out row."""

    is_trained: np.ndarray
    shares_image: np.ndarray  # with training, and is not the same as a row of it
    groups: np.ndarray  # rows that share a picture, or are the same, have one number
    images: int = 0  # how many of the pictures are trained on

    @classmethod
    def of(cls, held_out: Examples, trained: Sequence[Examples] = ()) -> "Overlap":
        own, others = _Rows(held_out), [_Rows(rows) for rows in trained if len(rows)]
        numbers = _components(len(own.distinct), _same_pictures(own, own))
        pictures = own.pictures_of_prompts(numbers)
        is_trained, seen = np.zeros(len(held_out), bool), set()
        for other in others:
            theirs = np.full(len(other.distinct), _OTHER)
            for mine, their in _same_pictures(own, other):
                theirs[their] = numbers[mine]
            is_trained |= own.are_among(other, pictures, theirs)
            seen |= set(np.unique(theirs).tolist()) - {_OTHER}
        subjects = _without_common(pictures)
        shares = np.array([not seen.isdisjoint(x) for x in subjects], bool)
        said = own.last_said(own.field([own, *others]), with_system=True)
        firsts: dict[Hashable, int] = {}
        links = [
            (row, firsts.setdefault(link, row))
            for row, text in enumerate(said)
            for link in (*subjects[row], *[(text, pictures[row])] * (text is not None))
        ]
        groups = _components(len(held_out), links)
        return cls(is_trained, shares & ~is_trained, groups, len(seen))

    def select(self, rows: np.ndarray) -> "Overlap":
        return Overlap(self.is_trained[rows], self.shares_image[rows], self.groups[rows])


def overlap(train: Examples, held_out: Examples) -> dict[str, Any]:
    """How many held-out `rows` and `images` are trained on too, and the `first` such row."""
    found = Overlap.of(held_out, [train])
    leaks = found.is_trained | found.shares_image
    first = origin(held_out[int(leaks.argmax())]) if leaks.any() else None
    return {"rows": int(found.is_trained.sum()), "images": found.images, "first": first}


class _Rows:
    """The columns that are compared. Rows of an earlier release have only keys and digests."""

    def __init__(self, rows: Examples) -> None:
        self.rows, self.has_wording = rows, "wording" in rows.table.column_names
        none = pa.chunked_array([pa.nulls(len(rows.table), _NO_IMAGES)])
        column = rows.table["images"] if "images" in rows.table.column_names else none
        self.images, self.places, self.owners = flattened(column, rows.positions)
        digests = pc.struct_field(self.images, "digest").combine_chunks().take(self.places)
        encoded = digests.dictionary_encode()
        self.distinct, self.kinds = encoded.dictionary, encoded.indices.to_numpy()
        self.starts = self.owners.searchsorted(np.arange(len(rows) + 1))

    @cached_property
    def first_places(self) -> np.ndarray:
        """Of each distinct image, in `images`."""
        return self.places[np.unique(self.kinds, return_index=True)[1]]

    @cached_property
    def looks(self) -> tuple[np.ndarray, np.ndarray]:
        """Which distinct images have a look, and those looks. A video has none."""
        if self.images.type.get_field_index("look") < 0:
            return np.empty(0, int), np.empty((0, SIDE * SIDE), np.uint8)
        column = pc.struct_field(self.images, "look")
        which = np.flatnonzero(pc.is_valid(column).to_numpy()[self.first_places])
        looks, slots = np.empty((len(which), SIDE * SIDE), np.uint8), np.full(len(column), -1)
        slots[self.first_places[which]] = np.arange(len(which))
        ends = np.cumsum([len(chunk) for chunk in column.chunks], dtype=int)
        for chunk, own in zip(column.chunks, np.split(slots, ends), strict=False):
            found = b"".join(chunk.filter(own >= 0).to_pylist())
            looks[own[own >= 0]] = np.frombuffer(found, np.uint8).reshape(-1, SIDE * SIDE)
        return which, looks

    def open(self, kind: int) -> PIL.Image.Image:
        return decode(content_of(self.images[self.first_places[kind]].as_py()))

    def wording(self, name: str) -> np.ndarray:
        return pc.struct_field(self.rows.table["wording"], name).to_numpy()[self.rows.positions]

    def said(self, field: str, with_system: bool) -> tuple[np.ndarray, np.ndarray]:
        """The hashes in a field of `wording`, and the row of each."""
        if not self.has_wording:
            return np.empty(0, np.uint64), np.empty(0, int)
        column = pc.struct_field(self.rows.table["wording"], field)
        values, places, owners = flattened(column, self.rows.positions)
        hashes = values.to_numpy()[places]
        return hashes ^ self.wording("system")[owners] if with_system else hashes, owners

    def last_said(self, field: str, with_system: bool) -> list[int | None]:
        hashes, owners = self.said(field, with_system)
        last = dict(zip(owners.tolist(), hashes.tolist(), strict=True))
        return [last.get(row) for row in range(len(self.rows))]

    def field(self, sides: Sequence["_Rows"]) -> str:
        """That of `wording` by which these rows are compared with those of `sides`."""
        is_judged = "desirable" in self.rows.table.column_names
        prompts = np.concatenate([side.said("prompts", False)[0] for side in sides])
        is_one = (prompts == prompts[:1]).all() and not any(side.varies_besides for side in sides)
        return "exchanges" if is_judged or is_one else "prompts"

    @property
    def varies_besides(self) -> bool:
        return len(self.distinct) > 1 or self.varies_in_system

    @cached_property
    def varies_in_system(self) -> bool:
        return self.has_wording and len(np.unique(self.wording("system"))) > 1

    def pictures(self, row: int, numbers: np.ndarray) -> tuple[int, ...]:
        return tuple(numbers[self.kinds[self.starts[row] : self.starts[row + 1]]].tolist())

    def pictures_of_prompts(self, numbers: np.ndarray) -> list[tuple[int, ...]]:
        counts = self.wording("images") if self.has_wording else [None] * len(self.rows)
        return [self.pictures(row, numbers)[:count] for row, count in enumerate(counts)]

    def are_among(
        self, other: "_Rows", pictures: Sequence[tuple[int, ...]], numbers: np.ndarray
    ) -> np.ndarray:
        """`pictures` are these rows', and `numbers` gives the other's images the same numbers."""
        if not (self.has_wording and other.has_wording):
            own, known = (x.rows.table["key"].take(x.rows.positions) for x in (self, other))
            return pc.is_in(own, known.combine_chunks()).to_numpy()
        # A system turn that all rows have is an instruction, and no part of the question.
        how = self.field([self, other]), self.varies_in_system and other.varies_in_system
        asked = list(zip(self.last_said(*how), pictures, strict=True))
        counts = {text: len(own) for text, own in asked if text is not None}
        hashes, owners = other.said(*how)
        hits = np.isin(hashes, np.array([*counts], np.uint64))
        known = {
            (text, other.pictures(row, numbers)[: counts[text]])
            for text, row in zip(hashes[hits].tolist(), owners[hits].tolist(), strict=True)
        }
        return np.array([row in known for row in asked], bool)


def _same_pictures(own: _Rows, other: _Rows) -> Iterator[tuple[int, int]]:
    """Pairs of their distinct images."""
    equal = pc.index_in(own.distinct, other.distinct).to_pylist()
    yield from ((mine, their) for mine, their in enumerate(equal) if their is not None)
    if not len(own.looks[0]):
        return
    (mine, looks), (theirs, others) = own.looks, other.looks
    near = ((int(mine[a]), int(theirs[b])) for a, b in lookalikes(looks, others))
    yield from same_pictures((x for x in near if equal[x[0]] != x[1]), own.open, other.open)


def _without_common(pictures: Sequence[tuple[int, ...]]) -> list[set[int]]:
    """A picture that every row has beside its own, such as an example, is part of the wording."""
    counts = Counter(number for own in pictures for number in set(own))
    common = {number for number, count in counts.items() if count == len(pictures) > 1}
    return [set(own) - common or set(own) for own in pictures]


def _components(count: int, links: Iterable[tuple[int, int]]) -> np.ndarray:
    """A number for each of `count` things, which those that are linked share."""
    parents = list(range(count))

    def root(index: int) -> int:
        while (parent := parents[index]) != index:
            parents[index] = index = parents[parent]
        return index

    for one, other in links:
        parents[root(one)] = root(other)
    return np.array([root(index) for index in range(count)], int)
