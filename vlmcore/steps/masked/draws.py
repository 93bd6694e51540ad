"""Masked copies of a row's completion."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlmcore.data.examples import Example
from vlmcore.kernels.masks import mask_positions
from vlmcore.models.masked import MaskedPack

_FILLER: Example = {"input_ids": [0] * 8, "tokens": 8, "start": 1, "completion_length": 1}
_FILLER |= {"base": 0, "prng": "splitmix"}


@dataclass(frozen=True)
class Draws:
    """Masked copies of rows, as one pack."""

    pack: MaskedPack
    counts: Tensor  # [draws], l: how many positions are masked
    lengths: Tensor  # [draws], c: the completion's length
    sums: list[int]  # of each draw's masked positions, which identifies its mask

    @classmethod
    def of(cls, wanted: Sequence[tuple[Example, int]], mask_id: int) -> "Draws":
        """`wanted` holds rows and which of their draws, counted from 0. None gives a filler."""
        wanted = wanted or [(_FILLER, 0)]
        sequences, masks = [], []
        for example, draw in wanted:
            ids = np.asarray(example["input_ids"], dtype=np.int64)
            sequences.append(np.pad(ids, (0, example["tokens"] - len(ids)), "edge"))
            length, prng = example["completion_length"], example["prng"]
            masks.append(example["start"] + mask_positions(example["base"], draw + 1, length, prng))
        lengths = [len(sequence) for sequence in sequences]
        counts = [len(mask) for mask in masks]
        offsets = np.repeat(np.cumsum([0, *lengths[:-1]]), counts)
        masked = torch.from_numpy(np.concatenate(masks) + offsets)
        truth = torch.from_numpy(np.concatenate(sequences))
        return cls(
            MaskedPack(truth.index_fill(0, masked, mask_id), lengths, masked, truth[masked]),
            torch.tensor(counts),
            torch.tensor([example["completion_length"] for example, _ in wanted]),
            [int(mask.sum()) for mask in masks],
        )
