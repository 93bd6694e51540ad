"""The latent rollout: each latent is the last hidden state at the position before it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlmcore.kernels.cache import Cache, CacheSpan
from vlmcore.kernels.latent_visibility import Role
from vlmcore.models.decoding.stages import States
from vlmcore.models.processing.packs import Inputs
from vlmcore.models.staged import StagedVisionModel
from vlmcore.recipes.monet.structure import Structure


class Rollout:
    """Fills in a pack's latents, without gradient. Pass n gives every row its nth latent.

    Each token up to a row's last latent goes through the model once. `passes` asks for at least
    that many, since sharded ranks must all call the model equally often.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: StagedVisionModel,
        inputs: Inputs,
        structure: Structure,
        passes: int = 0,
    ) -> None:
        self._model, self._rule, self._offsets = (
            model,
            structure.rule(model.device),
            structure.offsets,
        )
        deepstack = [layer.detach() for layer in inputs.deepstack]
        self._inputs = replace(inputs, embeds=inputs.embeds.clone(), deepstack=deepstack)
        self._cached = [0] * len(structure.lengths)
        self.cache = Cache(structure.lengths, model.device)
        places = structure.latent_places()
        for number in range(max(passes, *map(len, places))):
            if ends := {row: own[number] for row, own in enumerate(places) if number < len(own)}:
                latents = self._indexes([CacheSpan(row, end, end + 1) for row, end in ends.items()])
                self._inputs.embeds[self._on_device(latents)] = self.advance(ends)
            else:
                model.decode(self._select(torch.tensor([0])), model.causal([1]))
        self._latent_indexes = structure.where(Role.LATENT)
        self.latents = self._inputs.embeds[self._on_device(self._latent_indexes)]
        self._tails = [
            CacheSpan(r, own[0], structure.lengths[r]) for r, own in enumerate(places) if own
        ]
        self._tails = self._tails or [
            CacheSpan(0, 0, 1)
        ]  # a pack without latents calls the model too
        self.tail = self._indexes(self._tails)  # all the tokens that a latent can affect

    def advance(self, ends: Mapping[int, int]) -> Tensor:
        """Read on in some rows, up to these lengths. Returns their last states: [rows, width]."""
        spans = [CacheSpan(row, self._cached[row], end) for row, end in ends.items()]
        for row, end in ends.items():
            self._cached[row] = end
        inputs = self._select(self._indexes(spans))
        states = self._model.decode(inputs, self.cache.spans(spans, self._rule)).last
        last = torch.tensor([span.end - span.start for span in spans]).cumsum(0) - 1
        return states[self._on_device(last)]

    def replay(self, latents: Tensor, layers: Sequence[int], at: Tensor) -> States:
        """One pass over `tail` with these latents as inputs. `at` indexes the whole pack."""
        inputs = self._select(self.tail)
        embeds = inputs.embeds.index_copy(0, self.in_tail(self._latent_indexes), latents)
        attention = self.cache.spans(self._tails, self._rule, write=False)
        return self._model.decode(
            replace(inputs, embeds=embeds), attention, layers, self.in_tail(at)
        )

    def in_tail(self, indexes: Tensor) -> Tensor:
        """Where these tokens of the pack lie in `tail`, on the device."""
        return self._on_device(torch.searchsorted(self.tail, indexes))

    def _select(self, indexes: Tensor) -> Inputs:
        return self._inputs.select(self._on_device(indexes))

    def _indexes(self, spans: Sequence[CacheSpan]) -> Tensor:
        return torch.cat(
            [self._offsets[row] + torch.arange(start, end) for row, start, end in spans]
        )

    def _on_device(self, indexes: Tensor) -> Tensor:
        return indexes.to(self._model.device, non_blocking=True)
