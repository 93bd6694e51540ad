"""Rows as a model takes them: end to end, or in padded batches. They are built on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from vlmcore.data.prefixes import PrefixTree
from vlmcore.models.route import Kind

ROWS_AT_ONCE = 64  # that are answered together. Each takes a cache as long as the longest

Pixels = dict[str, Tensor]
"""The arguments of the stock model's `get_image_features`."""


@dataclass(frozen=True)
class Unseen:
    """An image whose features were not stored when its pack was built."""

    pixels: Pixels
    tokens: int


@dataclass(frozen=True)
class PackImages:
    """A pack's images, as stored features or as pixels."""

    keys: list[str]  # in the pack's order, with repeats
    stored: dict[str, Tensor]
    unseen: dict[str, Unseen]


@dataclass(frozen=True)
class Inputs:
    """All that the language model reads, on the device."""

    embeds: Tensor  # [tokens, width]
    positions: Tensor  # [axes, tokens]
    deepstack: Sequence[Tensor] = ()  # [tokens, width], added after each of the first layers

    def select(self, indexes: Tensor) -> "Inputs":
        """Some of the tokens, in any order and with repeats. No image is encoded again."""
        deepstack = [layer[indexes] for layer in self.deepstack]
        return Inputs(self.embeds[indexes], self.positions[:, indexes], deepstack)


@dataclass(frozen=True)
class PackedRows:
    """Sequences end to end."""

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]: one rotary axis, or M-RoPE's three
    lengths: list[int]
    image_places: Tensor  # the indexes of the tokens that image features replace
    pixels: Pixels | None
    images: PackImages | None = None  # instead of `pixels`, where features are stored
    repeats: Tensor | None = None  # each place's feature, where `pixels` has a shared image once
    inputs: Inputs | None = None  # once a model has `embedded` it
    identities: np.ndarray | None = None  # the rows' ids, but an image's tokens are its own

    def prefixes(self) -> PrefixTree:
        if self.identities is None:
            return PrefixTree.flat(self.lengths)
        return PrefixTree.of(self.identities, self.lengths)

    def beginnings(self, lengths: list[int]) -> "PackedRows":
        """The first tokens of each row of an embedded pack."""
        assert self.inputs
        rows = torch.arange(sum(self.lengths)).split(self.lengths)
        kept = torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])
        inputs = self.inputs.select(kept.to(self.inputs.embeds.device, non_blocking=True))
        ids, positions = self.input_ids[kept], self.positions[:, kept]
        own = None if self.identities is None else self.identities[kept.numpy()]
        no_places = self.image_places[:0]
        return PackedRows(ids, positions, lengths, no_places, None, inputs=inputs, identities=own)


@dataclass(frozen=True)
class Batch:
    """Rows of one kind, as the stock processor gives them."""

    kind: Kind
    rows: list[int]  # their places among the pack's. A filler's row has none.
    inputs: dict[str, Any]


@dataclass(frozen=True)
class PaddedRows:
    """A pack for the stock forward pass."""

    input_ids: Tensor  # [tokens], end to end
    lengths: list[int]
    batches: list[Batch]


Pack = PackedRows | PaddedRows


Replies = Sequence[Sequence[Sequence[int]]]


@dataclass(frozen=True)
class ReplyPack:
    """Several replies to each of some prompts."""

    pack: Pack  # where prompts are shared, its `lengths` are theirs
    counts: Tensor  # [rows, replies], the tokens of each. One that a row lacks has 0.
    before: Tensor  # [reply tokens], the index of the token whose state predicts each
    tokens: Tensor  # [reply tokens]

    @classmethod
    def behind(cls, prompts: PackedRows, replies: Replies) -> Self:
        """Every prompt once, and then every reply."""
        ids, positions = [prompts.input_ids], [prompts.positions]
        before, start = [torch.zeros(0, dtype=torch.long)], len(prompts.input_ids)
        for end, own in zip(accumulate(prompts.lengths), replies, strict=True):
            for reply in own:
                steps = torch.arange(len(reply))
                ids.append(torch.tensor(reply, dtype=torch.long))
                # A prompt ends on text, so each rotary axis counts on from its last token.
                positions.append(prompts.positions[:, end - 1, None] + 1 + steps)
                before.append(torch.where(steps == 0, end - 1, start + steps - 1))
                start += len(reply)
        pack = replace(prompts, input_ids=torch.cat(ids), positions=torch.cat(positions, 1))
        return cls(
            pack, _counts(replies), torch.cat(before), pack.input_ids[len(prompts.input_ids) :]
        )

    @classmethod
    def at_the_ends(cls, pack: Pack, replies: Replies) -> Self:
        """Each row of `pack` is a copy of a prompt, and then one of the replies."""
        lengths = [len(reply) for row in replies for reply in row if reply]
        ends = zip(accumulate(pack.lengths), lengths, strict=True)
        places = [place for end, length in ends for place in range(end - length, end)]
        targets = torch.tensor(places, dtype=torch.long)
        return cls(pack, _counts(replies), targets - 1, pack.input_ids[targets])


def _counts(replies: Replies) -> Tensor:
    counts = torch.zeros(len(replies), max(2, *map(len, replies)), dtype=torch.long)
    for row, own in enumerate(replies):
        counts[row, : len(own)] = torch.tensor([*map(len, own)], dtype=torch.long)
    return counts
