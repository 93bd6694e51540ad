"""Causal attention over a pack, narrowed by a rule about which tokens may see which."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmcore.kernels.attention import Call, attend

Rule = Callable[[Tensor, Tensor], Tensor]
"""Pack indexes of queries [q, 1] and keys [1, k] -> whether each query may see each key [q, k]."""


class Restricted:
    """A token always sees itself. Flash attention takes no mask, so each row gets its own."""

    def __init__(self, lengths: Sequence[int], rule: Rule, device: torch.device) -> None:
        self._lengths = list(lengths)
        self._masks = []
        for indexes in torch.arange(sum(lengths), device=device).split(self._lengths):
            queries, keys = indexes[:, None], indexes[None]
            self._masks.append((rule(queries, keys) & (keys < queries)) | (keys == queries))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        rows = zip(*(x.split(self._lengths) for x in (query, key, value)), self._masks, strict=True)
        return torch.cat(
            [
                attend(q, k, v, call, mask if call.reach is None else mask.triu(-call.reach))
                for q, k, v, mask in rows
            ]
        )
