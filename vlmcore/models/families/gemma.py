"""Gemma 3 and 4, packed: the tokens of one image see each other in both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlmcore.kernels.attention import Attention, Call, attend
from vlmcore.models.stock import StockVisionModel


@dataclass(frozen=True)
class WholeImages:
    """Causal attention, in which each image's queries are then answered again."""

    causal: Attention
    images: Sequence[tuple[int, int, int]]  # its row's start, and its own start and end
    in_global_layers: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        output = self.causal(query, key, value, call)
        if call.reach is None and not self.in_global_layers:
            return output
        pieces, done = [], 0
        for first, start, end in self.images:
            visible = None
            if call.reach is not None:  # a window limits how far back a token sees, not forward
                first = max(first, start - call.reach)
                visible = query.new_ones(end - start, end - first, dtype=torch.bool)
                visible = visible.triu(start - first - call.reach)
            own = attend(query[start:end], key[first:end], value[first:end], call, visible)
            pieces += [output[done:start], own]
            done = end
        return torch.cat([*pieces, output[done:]])


class Gemma(StockVisionModel):
    """The stock model, with attention in both directions inside each image."""

    def attention(self, inputs: dict[str, Any], lengths: list[int]) -> Attention:
        config, causal = self.network.config, super().attention(inputs, lengths)
        is_third = config.model_type == "gemma3"
        if not is_third and config.text_config.use_bidirectional_attention != "vision":
            return causal
        is_image = (inputs["input_ids"] == config.image_token_id).numpy()
        images = [
            (first, first + start, first + end)
            for first, row in zip(accumulate(lengths, initial=0), is_image, strict=False)
            for start, end in np.flatnonzero(np.diff(row, prepend=0, append=0)).reshape(-1, 2)
        ]
        return WholeImages(causal, images, is_third) if images else causal
