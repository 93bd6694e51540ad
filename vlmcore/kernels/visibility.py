"""Causal attention over a pack, narrowed by a rule about which tokens may see which."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlmcore.kernels.attention import Call, attend

Rule = Callable[[Tensor, Tensor], Tensor]
"""Pack indexes of queries [q, 1] and keys [1, k] -> whether each query may see each key [q, k]."""

# cuDNN builds a plan for every new shape, and here nearly every call has one.
ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def visible(rule: Rule | None, queries: Tensor, keys: Tensor) -> Tensor:
    """Causal attention under `rule`, in which a token always sees itself."""
    if rule is None:
        return keys <= queries
    return (rule(queries, keys) & (keys < queries)) | (keys == queries)


def attend_within(query: Tensor, key: Tensor, value: Tensor, call: Call, mask: Tensor) -> Tensor:
    """Attention for one row's last tokens. `mask` is [queries, keys]."""
    if call.reach is not None:
        mask = mask.triu(len(key) - len(query) - call.reach)
    if query.is_cuda:  # the memory-efficient kernel takes a mask, but no shared heads
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    elif len(query) == len(key) and (lead := _plainly_causal(mask)):
        # A masked call scores every pair, and a causal call half of them.
        first = attend(query[:lead], key[:lead], value[:lead], call, causal=True)
        if lead == len(query):
            return first
        return torch.cat([first, attend(query[lead:], key, value, call, mask[lead:])])
    with sdpa_kernel(ANY_SHAPE):
        return attend(query, key, value, call, mask)


def _plainly_causal(mask: Tensor) -> int:
    """How many of a row's first tokens see all that precedes them. A GPU would wait for it."""
    seen = mask.view(torch.uint8).sum(1, dtype=torch.int32)
    return int((seen == torch.arange(1, len(mask) + 1)).cumprod(0).sum())


class Restricted:
    """Flash attention takes no mask, so each row gets its own."""

    def __init__(self, lengths: Sequence[int], rule: Rule, device: torch.device) -> None:
        self._lengths, self._rule, self._device = list(lengths), rule, device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        rows = zip(*(x.split(self._lengths) for x in (query, key, value)), self._masks, strict=True)
        return torch.cat([attend_within(q, k, v, call, mask) for q, k, v, mask in rows])

    def as_rule(self) -> tuple[Rule, int]:
        row = owners(self._lengths).to(self._device, non_blocking=True)
        return lambda q, k: (row[q] == row[k]) & visible(self._rule, q, k), len(row)

    @cached_property
    def _masks(self) -> list[Tensor]:
        rows = torch.arange(sum(self._lengths), device=self._device).split(self._lengths)
        return [visible(self._rule, indexes[:, None], indexes[None]) for indexes in rows]


def owners(lengths: Sequence[int]) -> Tensor:
    """For each token of a pack, which of its sequences it is in."""
    return torch.repeat_interleave(torch.tensor(lengths))
