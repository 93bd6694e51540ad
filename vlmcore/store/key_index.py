"""Finding rows by key among millions, without a Python object for each.

An index is three sorted arrays: the two halves of each key's hash, and its row's number. That is
20 bytes a row. A large one lies in a temporary file of this machine and is mapped. A file in the
store could be shared, but over NFS a mapped file that another node replaces kills its reader.
"""

import tempfile
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

ABSENT = -1
MAPPED_FROM = 2**16  # rows
_AT_ONCE = 2**14


def hashes_of(keys: Sequence[str]) -> np.ndarray:
    """[keys, 2]"""
    joined = b"".join(xxhash.xxh3_128_digest(key.encode()) for key in keys)
    return np.frombuffer(joined, np.uint64).reshape(-1, 2)


def hashes_in(column: pa.ChunkedArray) -> np.ndarray:
    found = np.empty((len(column), 2), np.uint64)
    for start in range(0, len(column), _AT_ONCE):
        keys = column.slice(start, _AT_ONCE).to_numpy()
        found[start : start + _AT_ONCE] = hashes_of(keys)
    return found


class KeyIndex:
    """Rows are numbered as they were added. Several may have one key."""

    def __init__(self) -> None:
        self._high = self._low = np.empty(0, np.uint64)
        self._numbers = np.empty(0, np.uint32)

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, hashes: np.ndarray) -> Self:
        count = len(self)
        high = np.concatenate([self._high, hashes[:, 0]])
        order = np.argsort(high, kind="stable").astype(np.uint32)
        self._high = _kept(high, order)
        del high
        self._low = _kept(np.concatenate([self._low, hashes[:, 1]]), order)
        new = np.arange(count, len(order), dtype=np.uint32)
        self._numbers = _kept(np.concatenate([self._numbers, new]), order)
        return self

    def rows_with(self, key: str) -> list[int]:
        [[high, low]] = hashes_of([key])
        alike = slice(self._high.searchsorted(high), self._high.searchsorted(high, "right"))
        return self._numbers[alike][self._low[alike] == low].tolist()

    def first_rows(self, keys: Sequence[str]) -> np.ndarray:
        """For each key, or `ABSENT`."""
        return self._first(*hashes_of(keys).T)

    def distinct(self, but_not_in: "KeyIndex | None" = None) -> np.ndarray:
        """The first row that has each key, in the rows' order."""
        found = [np.empty(0, np.uint32)]
        for part in _parts(len(self)):
            high, low, numbers = self._high[part], self._low[part], self._numbers[part]
            wanted = self._first(high, low) == numbers
            if but_not_in is not None:
                wanted &= but_not_in._first(high, low) == ABSENT
            found.append(numbers[wanted])
        return np.sort(np.concatenate(found))

    def _first(self, high: np.ndarray, low: np.ndarray) -> np.ndarray:
        found, places = np.full(len(high), ABSENT), self._high.searchsorted(high)
        asked = np.arange(len(high))
        while len(asked := asked[places[asked] < len(self)]):  # again if half a hash is shared
            asked = asked[self._high[places[asked]] == high[asked]]
            is_it = self._low[places[asked]] == low[asked]
            found[asked[is_it]] = self._numbers[places[asked[is_it]]]
            places[asked := asked[~is_it]] += 1
        return found


def _parts(count: int) -> Iterable[slice]:
    return (slice(start, start + _AT_ONCE) for start in range(0, count, _AT_ONCE))


def _kept(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    if len(values) < MAPPED_FROM:
        return values[order]
    with tempfile.TemporaryFile(prefix="vlmflow-index-") as file:
        file.writelines(values[order[part]].data for part in _parts(len(order)))
        file.flush()
        return np.asarray(np.memmap(file, values.dtype, "r"))
