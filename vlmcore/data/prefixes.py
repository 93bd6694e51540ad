"""The beginnings that a pack's rows have in common, so that a causal model reads each once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np

ROOT = -1
LEAST_SHARED = 16  # tokens. Each piece costs a call of attention.
_LEAST_SAVED = 1 / 8  # of a pack's tokens, which pays for the copies that a GPU makes


@dataclass(frozen=True)
class PrefixTree:
    """Rows as pieces, each of which continues an earlier one. The pieces lie end to end."""

    pieces: list[int]  # their lengths
    parents: list[int]  # the piece that each continues, or `ROOT`
    ends: list[int]  # each row's last piece
    places: np.ndarray  # for each of the rows' tokens, its index among the pieces'
    kept: np.ndarray  # for each of the pieces' tokens, its first index among the rows'

    @classmethod
    def flat(cls, lengths: Sequence[int]) -> Self:
        """A piece for each row."""
        tokens, rows = np.arange(sum(lengths)), range(len(lengths))
        return cls(list(lengths), [ROOT] * len(rows), list(rows), tokens, tokens)

    @classmethod
    def of(cls, tokens: np.ndarray, lengths: Sequence[int], least: int = LEAST_SHARED) -> Self:
        """`tokens` are the rows' end to end, as numbers that are equal where the inputs are."""
        starts = [0, *accumulate(lengths)]
        rows, places = np.split(tokens, starts[1:-1]), np.empty(len(tokens), np.int64)
        pieces, parents, ends, kept = list[int](), list[int](), [ROOT] * len(rows), []
        waiting, size = [(list(range(len(rows))), 0, ROOT)], 0
        while waiting:
            alike, start, parent = waiting.pop()
            groups: dict[bytes | int, list[int]] = {}
            for row in (row for row in alike if lengths[row] > start):
                ahead = rows[row][start : start + least]
                groups.setdefault(ahead.tobytes() if len(ahead) == least else row, []).append(row)
            for group in groups.values():
                steps = np.arange(_common_length([rows[row][start:] for row in group]))
                for row in group:
                    places[starts[row] + start + steps], ends[row] = size + steps, len(pieces)
                waiting.append((group, start + len(steps), len(pieces)))
                pieces.append(len(steps))
                parents.append(parent)
                kept.append(starts[group[0]] + start + steps)
                size += len(steps)
        if size > (1 - _LEAST_SAVED) * len(tokens):
            return cls.flat(lengths)
        return cls(pieces, parents, ends, places, np.concatenate(kept))

    @property
    def shares_tokens(self) -> bool:
        return len(self.kept) < len(self.places)

    @property
    def is_flat(self) -> bool:
        return not self.shares_tokens and set(self.parents) == {ROOT}

    def with_branches(self, branches: Sequence[Sequence[int]]) -> Self:
        """With continuations of each row, of these lengths. Their tokens follow all the rows'."""
        new = [(n, end) for end, own in zip(self.ends, branches, strict=True) for n in own if n]
        steps = np.arange(sum(length for length, _ in new))
        return type(self)(
            [*self.pieces, *(length for length, _ in new)],
            [*self.parents, *(parent for _, parent in new)],
            self.ends,
            np.concatenate([self.places, len(self.kept) + steps]),
            np.concatenate([self.kept, len(self.places) + steps]),
        )


def _common_length(rows: Sequence[np.ndarray]) -> int:
    shortest = min(map(len, rows))
    stacked = np.stack([row[:shortest] for row in rows])
    return int(np.append((stacked != stacked[0]).any(0), True).argmax())
