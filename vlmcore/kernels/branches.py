"""Causal attention for prompts that each have several continuations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlmcore.kernels.attention import Call, Packed


class Branched:
    """The pack holds every prompt once, then every branch. A branch sees its prompt and itself.

    Flash attention takes no mask, so inside this call each branch is laid behind a copy of its
    prompt. No weight of the model sees a copy, and the backward pass makes them again.
    """

    def __init__(
        self, prompts: Sequence[int], branches: Sequence[Sequence[int]], device: torch.device
    ) -> None:
        """`branches` holds, for each prompt, the lengths of its own. Any may be 0."""
        self._pieces = list(prompts)
        self._order: list[int] = []  # the pieces, as whole sequences
        sequences = []
        for prompt, own in enumerate(branches):
            for length in [length for length in own if length] or [0]:
                self._order += [prompt, len(self._pieces)]
                self._pieces.append(length)
                sequences.append(prompts[prompt] + length)
        self._attention = Packed.of(sequences, causal=True, device=device)
        self._place_of = {piece: place for place, piece in enumerate(self._order)}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if not torch.is_grad_enabled():
            return self._attend(query, key, value, call)
        return checkpoint(self._attend, query, key, value, call, use_reentrant=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        output = self._attention(self._copied(query), self._copied(key), self._copied(value), call)
        pieces = output.split([self._pieces[piece] for piece in self._order])
        return torch.cat([pieces[self._place_of[piece]] for piece in range(len(self._pieces))])

    def _copied(self, states: Tensor) -> Tensor:
        # Unlike an index, this needs no atomics in the backward pass.
        pieces = states.split(self._pieces)
        return torch.cat([pieces[piece] for piece in self._order])
