"""Runs a stock stack of layers on a padded batch's real tokens alone, laid end to end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vlmcore.kernels.attention import Attention


@contextmanager
def without_padding(
    stack: nn.Module, real: Tensor, attention: Attention, device: torch.device
) -> Iterator[None]:
    """`real` is [rows, width], on the host. Every input of that shape is packed with the tokens."""
    rows, width = real.shape
    places = real.flatten().nonzero()[:, 0].to(device, non_blocking=True)

    def packed(value: Any) -> Any:
        is_by_token = isinstance(value, Tensor) and value.shape[:2] == real.shape
        return value.flatten(0, 1)[places][None] if is_by_token else value

    def before(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = torch.arange(width, device=device)[None]
        positions = positions.expand(*positions.shape[:-2], rows, width).flatten(-2)
        own = {"position_ids": positions[..., None, places], "attention_mask": None}
        kwargs = {name: packed(value) for name, value in kwargs.items() if name not in own}
        return tuple(map(packed, args)), kwargs | own | {"pack_attention": attention}

    def after(_module: nn.Module, _args: Any, output: Any) -> Any:
        [states] = output.last_hidden_state
        spread = states.new_zeros(rows * width, states.shape[1]).index_copy(0, places, states)
        output.last_hidden_state = spread.unflatten(0, real.shape)
        return output

    with (
        stack.register_forward_pre_hook(before, with_kwargs=True),
        stack.register_forward_hook(after),
    ):
        yield
