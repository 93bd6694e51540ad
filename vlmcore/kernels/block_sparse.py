"""FlexAttention for a pack in which a rule says what each token sees. No dense mask is built."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from vlmcore.kernels.attention import Attention, Call
from vlmcore.kernels.visibility import Rule


class RuledAttention(Attention, Protocol):
    """One that can also say which token sees which."""

    def as_rule(self) -> tuple[Rule, int]:
        """All that it lets a token see, over the whole pack, and the pack's length."""


class BlockSparse:
    """The same attention as `plain`, which still serves layers with dropout or a window."""

    def __init__(self, plain: RuledAttention, device: torch.device) -> None:
        rule, tokens = plain.as_rule()
        self._plain = plain
        self._blocks = _for_device(create_block_mask, device.type)(
            lambda _batch, _head, query, key: rule(query, key), None, None, tokens, tokens, device
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if call.dropout or call.reach is not None:
            return self._plain(query, key, value, call)
        output = _for_device(flex_attention, query.device.type)(
            *(states.transpose(0, 1)[None] for states in (query, key, value)),
            block_mask=self._blocks,
            scale=call.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        return output[0].transpose(0, 1)


@cache
def _for_device(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """Only compiled are they sparse. A CPU has no backward pass for them, and only tests use it."""
    return torch.compile(function, dynamic=True) if kind == "cuda" else function
