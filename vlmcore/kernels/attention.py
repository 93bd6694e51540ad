"""Attention over a pack: sequences laid end to end, none of which sees another."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass(frozen=True)
class Call:
    """What a layer asks of attention. A token sees `reach` positions each way, or all."""

    layer: int | None
    scale: float | None
    reach: int | None = None
    dropout: float = 0.0


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """query [tokens, heads, size], key and value [tokens, kv_heads, size] -> like query."""


@dataclass(frozen=True)
class Packed:
    """Varlen flash attention on CUDA in bfloat16, and one sequence at a time elsewhere."""

    offsets: Tensor  # [sequences + 1], int32
    longest: int
    causal: bool

    @classmethod
    def of(cls, lengths: Sequence[int], causal: bool, device: torch.device) -> Self:
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(offsets.to(device, non_blocking=True), max(lengths), causal)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if query.is_cuda and query.dtype == torch.bfloat16 and not call.dropout:
            return self._flash(query, key, value, call)
        lengths = self.offsets.diff().tolist()
        rows = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
        return torch.cat([self._one(q, k, v, call) for q, k, v in rows])

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        options = {"enable_gqa": True} if _VARLEN_GROUPS_HEADS else {}
        if groups > 1 and not options:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        reach = -1 if call.reach is None else call.reach
        output = varlen_attn(
            *(query, key, value, self.offsets, self.offsets, self.longest, self.longest),
            scale=call.scale,
            window_size=(reach, 0 if self.causal else reach),
            **options,  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output

    def _one(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if call.reach is None or len(query) <= call.reach + 1:
            return attend(query, key, value, call, causal=self.causal)
        visible = query.new_ones(len(query), len(query), dtype=torch.bool)
        visible = visible.triu(-call.reach).tril(0 if self.causal else call.reach)
        return attend(query, key, value, call, visible)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    call: Call,
    visible: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention within one sequence. `visible` is [queries, keys]."""
    output = scaled_dot_product_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        attn_mask=visible,
        dropout_p=call.dropout,
        is_causal=causal,
        scale=call.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[0].transpose(0, 1)
