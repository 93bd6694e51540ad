"""A key-value cache for rows of different lengths: one packed prefill, then a token a row."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vlmcore.kernels.attention import Attention, Call


class Cache:
    def __init__(self, lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self.lengths = torch.tensor(lengths, device=device)  # [rows], filled so far
        self._longest = max(lengths)
        self._capacity = max(lengths) + new_tokens
        self._rows = torch.arange(len(lengths), device=device)
        self._layers: dict[int | None, tuple[Tensor, Tensor]] = {}  # [rows, kv_heads, slots, size]

    def prefill(self, attention: Attention) -> Attention:
        """`attention` over the pack of all the rows, which also fills the cache."""
        rows, slots = (self._slots(self._longest) < self.lengths[:, None]).nonzero().T

        def fill(query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
            shape = len(self._rows), key.shape[1], self._capacity, key.shape[2]
            self._layers[call.layer] = key.new_zeros(shape), value.new_zeros(shape)
            self._write(call, rows, slots, key, value)
            return attention(query, key, value, call)

        return fill

    def step(self) -> Attention:
        """Attention for a pack that holds the next token of each row."""
        slots = self.lengths
        self.lengths, self._longest = slots + 1, self._longest + 1
        return partial(self._attend, slots, slots[:, None] - self._slots(self._longest))

    def _attend(
        self, slots: Tensor, age: Tensor, query: Tensor, key: Tensor, value: Tensor, call: Call
    ) -> Tensor:
        keys, values = self._write(call, self._rows, slots, key, value)
        visible = age >= 0 if call.reach is None else (age >= 0) & (age <= call.reach)
        # The query heads that share a key head stand in for query positions, so nothing is copied.
        output = scaled_dot_product_attention(
            query.unflatten(1, (key.shape[1], -1)),
            keys[:, :, : age.shape[1]],
            values[:, :, : age.shape[1]],
            attn_mask=visible[:, None, None],
            scale=call.scale,
        )
        return output.flatten(1, 2)

    def _write(
        self, call: Call, rows: Tensor, slots: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[call.layer]
        keys[rows, :, slots], values[rows, :, slots] = key, value
        return keys, values

    def _slots(self, count: int) -> Tensor:
        return torch.arange(count, device=self._rows.device)
