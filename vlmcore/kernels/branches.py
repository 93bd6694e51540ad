"""Causal attention over a tree of pieces, such as a prompt with several continuations."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlmcore.kernels.attention import Call, Packed
from vlmcore.kernels.visibility import Rule, attend_within, owners, visible


class Branched:
    """The pack holds each piece once. A piece sees itself and all those that it continues.

    Flash attention takes no mask, so on a GPU each leaf is laid behind a copy of its ancestors
    inside this call. No weight of the model sees a copy, and the backward pass makes them again.
    """

    def __init__(
        self,
        pieces: Sequence[int],
        parents: Sequence[int],
        device: torch.device,
        rule: Rule | None = None,
    ) -> None:
        """Each piece's length, and the earlier one that it continues, or -1. `rule` hides more."""
        self._pieces, self._device, self._rule = list(pieces), device, rule
        self._seen: list[list[int]] = []  # by each piece, from its root to itself
        for piece, parent in enumerate(parents):
            self._seen.append([*(self._seen[parent] if parent >= 0 else ()), piece])
        sequences = [self._seen[leaf] for leaf in sorted({*range(len(pieces))} - {*parents})]
        self._order = [piece for sequence in sequences for piece in sequence]
        lengths = [sum(pieces[piece] for piece in sequence) for sequence in sequences]
        self._attention = Packed.of(lengths, causal=True, device=device)
        self._place_of = {piece: place for place, piece in enumerate(self._order)}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if self._rule or not query.is_cuda:
            return self._by_pieces(query, key, value, call)
        if not torch.is_grad_enabled():
            return self._by_copies(query, key, value, call)
        return checkpoint(self._by_copies, query, key, value, call, use_reentrant=False)

    def as_rule(self) -> tuple[Rule, int]:
        sees = torch.zeros(len(self._pieces), len(self._pieces), dtype=torch.bool)
        for own, seen in enumerate(self._seen):
            sees[own, seen] = True
        piece, sees = (x.to(self._device, non_blocking=True) for x in (owners(self._pieces), sees))
        return lambda q, k: visible(self._rule, q, k) & sees[piece[q], piece[k]], len(piece)

    def _by_pieces(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Each piece attends once, and lends its keys and values to those that continue it."""
        queries, keys, values = (x.split(self._pieces) for x in (query, key, value))
        outputs = []
        for own, seen, mask in zip(queries, self._seen, self._masks, strict=True):
            k, v = (torch.cat([states[piece] for piece in seen]) for states in (keys, values))
            outputs.append(attend_within(own, k, v, call, mask))
        return torch.cat(outputs)

    @cached_property
    def _masks(self) -> list[Tensor]:
        """Each piece's, over the pieces that it sees."""
        indexes = torch.arange(sum(self._pieces), device=self._device).split(self._pieces)
        return [
            visible(self._rule, own[:, None], torch.cat([indexes[piece] for piece in seen])[None])
            for own, seen in zip(indexes, self._seen, strict=True)
        ]

    def _by_copies(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        output = self._attention(self._copied(query), self._copied(key), self._copied(value), call)
        pieces = output.split([self._pieces[piece] for piece in self._order])
        return torch.cat([pieces[self._place_of[piece]] for piece in range(len(self._pieces))])

    def _copied(self, states: Tensor) -> Tensor:
        # Unlike an index, this needs no atomics in the backward pass.
        pieces = states.split(self._pieces)
        return torch.cat([pieces[piece] for piece in self._order])
