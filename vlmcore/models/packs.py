"""Rows as a model's adapter takes them, on the host: end to end, or in padded batches."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlmcore.models.route import Kind

Pixels = dict[str, Tensor]
"""The arguments of the stock model's `get_image_features`."""


@dataclass(frozen=True)
class Unseen:
    """An image whose features were not stored when its pack was built."""

    pixels: Pixels
    tokens: int


@dataclass(frozen=True)
class PackImages:
    keys: list[str]  # in the pack's order, with repeats
    stored: dict[str, Tensor]
    unseen: dict[str, Unseen]


@dataclass(frozen=True)
class VisionPack:
    """Sequences end to end."""

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]: one rotary axis, or M-RoPE's three
    lengths: list[int]
    image_places: Tensor  # the indexes of the tokens that image features replace
    pixels: Pixels | None
    images: PackImages | None = None  # instead of `pixels`, where features are stored
    repeats: Tensor | None = None  # each place's feature, where `pixels` has a shared image once


@dataclass(frozen=True)
class Batch:
    """Rows of one kind, as the stock processor gives them."""

    kind: Kind
    rows: list[int]  # their places among the pack's. A filler's row has none.
    inputs: dict[str, Any]


@dataclass(frozen=True)
class Batches:
    """A pack for the stock forward pass."""

    input_ids: Tensor  # [tokens], end to end
    lengths: list[int]
    batches: list[Batch]


Pack = VisionPack | Batches
