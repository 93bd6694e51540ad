"""Attention over a pack: sequences laid end to end, none of which sees another."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

_VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_LARGEST_FLASH_HEAD = 256


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    on_gpu = device.type != "cpu" and dtype == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)


@dataclass(frozen=True)
class Call:
    """What a layer asks of attention. A token sees `reach` positions each way, or all."""

    layer: int | None
    scale: float | None
    reach: int | None = None
    dropout: float = 0.0


class Attention(Protocol):
    """A function from a pack's queries, keys and values to its outputs."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """query [tokens, heads, size], key and value [tokens, kv_heads, size] -> like query."""


@dataclass(frozen=True)
class Packed:
    """Varlen flash attention where a GPU has it. Elsewhere, a call a run of equal lengths."""

    offsets: Tensor  # [sequences + 1], int32
    lengths: Sequence[int]  # the same on the host, which would wait to read `offsets`
    causal: bool

    @classmethod
    def of(cls, lengths: Sequence[int], causal: bool, device: torch.device) -> Self:
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(offsets.to(device, non_blocking=True), lengths, causal)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        suits_flash = query.shape[2] == value.shape[2] <= _LARGEST_FLASH_HEAD and not call.dropout
        suits_flash &= query.shape[2] % 8 == 0
        if suits_flash and has_flash(query.device, query.dtype):
            return self._flash(query, key, value, call)
        runs = [(len(list(run)), length) for length, run in groupby(self.lengths)]
        sizes = [count * length for count, length in runs]
        outputs = [
            self._alike(q.unflatten(0, run), k.unflatten(0, run), v.unflatten(0, run), call)
            for run, q, k, v in zip(
                runs, *(x.split(sizes) for x in (query, key, value)), strict=True
            )
        ]
        return torch.cat([output.flatten(0, 1) for output in outputs])

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        options = {"enable_gqa": True} if _VARLEN_GROUPS_HEADS else {}
        if groups > 1 and not options:
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        reach, longest = -1 if call.reach is None else call.reach, max(self.lengths)
        output = varlen_attn(
            *(query, key, value, self.offsets, self.offsets, longest, longest),
            scale=call.scale,
            window_size=(reach, 0 if self.causal else reach),
            **options,  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output

    def _alike(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        length = query.shape[1]
        if call.reach is None or length <= call.reach + 1:
            return _attend_batch(query, key, value, call, None, self.causal)
        visible = query.new_ones(length, length, dtype=torch.bool)
        visible = visible.triu(-call.reach).tril(0 if self.causal else call.reach)
        return _attend_batch(query, key, value, call, visible, causal=False)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    call: Call,
    visible: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention within one sequence. `visible` is [queries, keys]."""
    return _attend_batch(query[None], key[None], value[None], call, visible, causal).squeeze(0)


def _attend_batch(
    query: Tensor, key: Tensor, value: Tensor, call: Call, visible: Tensor | None, causal: bool
) -> Tensor:
    """Each is [sequences, tokens, heads, size]."""
    groups = query.shape[2] // key.shape[2]
    if groups > 1 and query.is_cuda and not has_flash(query.device, query.dtype):
        # The one other fused kernel takes no groups, and the plain one holds all the scores.
        key, value = key.repeat_interleave(groups, 2), value.repeat_interleave(groups, 2)
    output = scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=visible,
        dropout_p=call.dropout,
        is_causal=causal,
        scale=call.scale,
        enable_gqa=query.shape[2] != key.shape[2],
    )
    return output.transpose(1, 2)
