"""Causal attention for prompts that each have several continuations."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlmcore.kernels.attention import Call, Packed
from vlmcore.kernels.visibility import Rule, attend_within, owners, visible


class Branched:
    """The pack holds every prompt once, then every branch. A branch sees its prompt and itself.

    Flash attention takes no mask, so on a GPU each branch is laid behind a copy of its prompt
    inside this call. No weight of the model sees a copy, and the backward pass makes them again.
    """

    def __init__(
        self,
        prompts: Sequence[int],
        branches: Sequence[Sequence[int]],
        device: torch.device,
        rule: Rule | None = None,
    ) -> None:
        """`branches` has each prompt's own lengths, of which any may be 0. `rule` hides more."""
        self._pieces, self._device, self._rule = list(prompts), device, rule
        self._prompt_of = list(range(len(prompts)))  # for each piece
        self._order: list[int] = []  # the pieces, as whole sequences
        sequences = []
        for prompt, own in enumerate(branches):
            for length in [length for length in own if length] or [0]:
                self._order += [prompt, len(self._pieces)]
                self._pieces.append(length)
                self._prompt_of.append(prompt)
                sequences.append(prompts[prompt] + length)
        self._attention = Packed.of(sequences, causal=True, device=device)
        self._place_of = {piece: place for place, piece in enumerate(self._order)}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if self._rule or not query.is_cuda:
            return self._by_pieces(query, key, value, call)
        if not torch.is_grad_enabled():
            return self._by_copies(query, key, value, call)
        return checkpoint(self._by_copies, query, key, value, call, use_reentrant=False)

    def as_rule(self) -> tuple[Rule, int]:
        piece = owners(self._pieces)
        piece, prompt = (
            x.to(self._device, non_blocking=True)
            for x in (piece, torch.tensor(self._prompt_of)[piece])
        )

        def allowed(q: Tensor, k: Tensor) -> Tensor:
            return visible(self._rule, q, k) & ((piece[k] == piece[q]) | (piece[k] == prompt[q]))

        return allowed, len(piece)

    def _by_pieces(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Each prompt attends once, and lends its keys and values to its branches."""
        queries, keys, values = (x.split(self._pieces) for x in (query, key, value))
        outputs = []
        for piece, (seen, mask) in self._views.items():
            k, v = (torch.cat([states[index] for index in seen]) for states in (keys, values))
            outputs.append(attend_within(queries[piece], k, v, call, mask))
        return torch.cat(outputs)

    @cached_property
    def _views(self) -> dict[int, tuple[list[int], Tensor]]:
        """For each piece that has tokens, the pieces that it sees, and its mask over them."""
        indexes = torch.arange(sum(self._pieces), device=self._device).split(self._pieces)
        views = {}
        for piece, prompt in enumerate(self._prompt_of):
            if self._pieces[piece]:
                keys = torch.cat([indexes[own] for own in sorted({prompt, piece})])
                mask = visible(self._rule, indexes[piece][:, None], keys[None])
                views[piece] = sorted({prompt, piece}), mask
        return views

    def _by_copies(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        output = self._attention(self._copied(query), self._copied(key), self._copied(value), call)
        pieces = output.split([self._pieces[piece] for piece in self._order])
        return torch.cat([pieces[self._place_of[piece]] for piece in range(len(self._pieces))])

    def _copied(self, states: Tensor) -> Tensor:
        # Unlike an index, this needs no atomics in the backward pass.
        pieces = states.split(self._pieces)
        return torch.cat([pieces[piece] for piece in self._order])
