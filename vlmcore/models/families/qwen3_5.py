"""Qwen3.5, packed. Its linear attention has a convolution and a state, which no row may inherit.

Empty tokens before each row clear the convolution, and the forget gate is shut at its first token.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlmcore.data.boxes import BOX_TOKENS, BoxConvention
from vlmcore.kernels.attention import Packed
from vlmcore.models.processing.stock import StockVisionProcessing
from vlmcore.models.stock import StockModel, StockVisionModel

_FORGET = 30  # e to the minus this is left of the state. More would round the gates after it.


def _rows_apart(
    layer: Any,
    stock: Callable[..., Tensor],
    hidden_states: Tensor,
    pack_attention: Packed | None = None,
    **options: Any,
) -> Tensor:
    if pack_attention is None:
        return stock(hidden_states=hidden_states, **options)
    offsets, gap = pack_attention.offsets.long(), layer.conv_kernel_size - 1
    _, tokens, width = hidden_states.shape
    places = torch.arange(tokens, device=offsets.device)
    places = places + gap * torch.bucketize(places, offsets[1:], right=True)
    spread = hidden_states.new_zeros(1, tokens + gap * (len(offsets) - 2), width)

    def shut(_module: Any, _args: Any, gate: Tensor) -> Tensor:
        """The state decays by exp(-exp(A_log) * softplus(gate + dt_bias))."""
        closed = (_FORGET / layer.A_log.float().exp() - layer.dt_bias).detach().to(gate.dtype)
        starts = places[offsets[1:-1]]
        return gate.index_copy(1, starts, closed.expand(1, len(starts), -1))

    with layer.in_proj_a.register_forward_hook(shut):
        output = stock(hidden_states=spread.index_copy(1, places, hidden_states), **options)
    return output[:, places]


class Qwen35Text(StockModel):
    """The stock model, whose linear attention starts anew at each row of a pack."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        for layer in network.modules():
            if hasattr(layer, "in_proj_a"):
                layer.forward = partial(_rows_apart, layer, layer.forward)


class Qwen35Processing(StockVisionProcessing):
    """The stock processor, and Qwen's way of writing boxes."""

    @property
    def box_convention(self) -> BoxConvention:
        tokens = self.tokenizer.get_added_vocab()
        return BoxConvention(_thousandths, all(token in tokens for token in BOX_TOKENS))


class Qwen35(StockVisionModel, Qwen35Text):
    """The same for the models that see."""

    processing_class = Qwen35Processing


def _thousandths(_width: int, _height: int) -> tuple[int, int]:
    return 1000, 1000
