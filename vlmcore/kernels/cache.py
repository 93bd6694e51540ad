"""A key-value cache for rows of different lengths.

A pack fills it at once (`prefill`) or piece by piece (`spans`). A decoder copies its rows
into a longer one (`take`), where they grow by a token each (`step`).
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from vlmcore.kernels.attention import Attention, Call, attend
from vlmcore.kernels.visibility import ANY_SHAPE, Rule, attend_within, visible


class CacheSpan(NamedTuple):
    """Consecutive tokens of one row, counted from the row's start."""

    row: int
    start: int
    end: int


class Cache:
    """Each layer's keys and values, with room for each row."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self._capacity = torch.tensor(lengths), max(lengths)
        self._offsets = [0, *accumulate(lengths)]
        self._rows = torch.arange(len(lengths), device=device)
        self._layers: dict[int | None, tuple[Tensor, Tensor]] = {}  # [rows, kv_heads, slots, size]

    def prefill(self, attention: Attention, places: Tensor) -> Attention:
        """`attention`, which also fills the cache. Its pack has the rows' tokens at `places`."""
        filled = (torch.arange(self._capacity) < self._lengths[:, None]).nonzero()
        rows, slots = filled.to(self._rows.device, non_blocking=True).T

        def fill(query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
            self._write(call, rows, slots, key[places], value[places])
            return attention(query, key, value, call)

        return fill

    def spans(self, spans: Sequence[CacheSpan], rule: Rule | None, write: bool = True) -> Attention:
        """Attention for a pack of these spans, in the rows' order. What precedes each is cached.

        Without `write` the cache stays as it is, so a backward pass may run the layers again.
        """
        if write and all(span.end - span.start == 1 for span in spans):
            places = [(span.row, span.start, self._offsets[span.row]) for span in spans]
            rows, slots, offsets = torch.tensor(places).to(self._rows.device, non_blocking=True).T
            queries = (offsets + slots)[:, None]
            keys = offsets[:, None] + self._slots(max(span.end for span in spans))
            allowed = visible(rule, queries, torch.minimum(keys, queries)) & (keys <= queries)
            which = slice(None) if len(spans) == len(self._rows) else rows
            return partial(self._attend, which, rows, slots, allowed)
        masks = []
        for row, start, end in spans:
            indexes = self._offsets[row] + self._slots(end)
            masks.append(visible(rule, indexes[start:, None], indexes[None]))

        def attention(query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
            keys, values = self._layer(call.layer, key)
            pieces = (
                x.split([end - start for _, start, end in spans]) for x in (query, key, value)
            )
            outputs = []
            for (row, start, end), mask, q, k, v in zip(spans, masks, *pieces, strict=True):
                own_keys, own_values = keys[row].transpose(0, 1), values[row].transpose(0, 1)
                if write:
                    own_keys[start:end], own_values[start:end] = k, v
                if start == 0 and rule is None and call.reach is None:
                    with sdpa_kernel(ANY_SHAPE):
                        outputs.append(attend(q, k, v, call, causal=True))
                else:
                    k, v = torch.cat([own_keys[:start], k]), torch.cat([own_values[:start], v])
                    outputs.append(attend_within(q, k, v, call, mask))
            return torch.cat(outputs)

        return attention

    def take(self, rows: Tensor, other: "Cache", others: Tensor) -> None:
        """Make these rows copies of those of `other`."""
        length = min(self._capacity, other._capacity)
        for layer, theirs in other._layers.items():
            for own, given in zip(self._layer(layer, theirs[0][:, :, 0]), theirs, strict=True):
                own[rows, :, :length] = given[others, :, :length]
                own[rows, :, length:] = 0  # a mask would not hide a NaN that was left there

    def step(self, lengths: Tensor, width: int, hidden: Tensor | None = None) -> Attention:
        """Attention for a pack of the next token of each of the first rows, which have `lengths`.

        All those are under `width`. `hidden` [rows, capacity] marks what a token may not see.
        """
        allowed, first = self._slots(width) <= lengths[:, None], slice(len(lengths))
        if hidden is not None:
            allowed &= ~hidden[:, :width]
        return partial(self._attend, first, self._rows[first], lengths, allowed)

    def _attend(
        self,
        which: slice | Tensor,  # `rows` again: a slice copies nothing
        rows: Tensor,
        slots: Tensor,
        allowed: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        call: Call,
    ) -> Tensor:
        keys, values = self._write(call, rows, slots, key, value)
        width = allowed.shape[1]
        if call.reach is not None:
            allowed = allowed & (slots[:, None] - self._slots(width) <= call.reach)
        # The query heads that share a key head stand in for query positions, so nothing is copied.
        with sdpa_kernel(ANY_SHAPE):
            output = scaled_dot_product_attention(
                query.unflatten(1, (key.shape[1], -1)),
                keys[which, :, :width],
                values[which, :, :width],
                attn_mask=allowed[:, None, None],
                scale=call.scale,
            )
        return output.flatten(1, 2)

    def _write(
        self, call: Call, rows: Tensor, slots: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._layer(call.layer, key)
        keys[rows, :, slots], values[rows, :, slots] = key, value
        return keys, values

    def _layer(self, layer: int | None, key: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            shape = len(self._rows), key.shape[1], self._capacity, key.shape[2]
            self._layers[layer] = key.new_zeros(shape), key.new_zeros(shape)
        return self._layers[layer]

    def _slots(self, count: int) -> Tensor:
        return torch.arange(count, device=self._rows.device)
