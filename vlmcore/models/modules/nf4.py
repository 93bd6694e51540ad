"""Frozen linear layers in four bits (NF4: Dettmers et al., 2023), through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from vlmcore.store.deferred import Deferred

BYTES_A_WEIGHT = 0.5 + 1 / 64 + 4 / (64 * 256)  # and a byte a block, and 4 for 256 of those


class Nf4Linear(nn.Linear):
    """Its weight is quantised when it first moves to a device, where that is fast.

    An earlier adapter stays beside it as two thin matrices. Merged, most would be rounded away.
    """

    weight: Any
    down: Tensor | None
    up: Tensor | None

    def __init__(self, stock: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.weight = _in_four_bits(stock.weight.data)
        self.bias = stock.bias
        self.register_buffer("down", None, persistent=False)
        self.register_buffer("up", None, persistent=False)

    def add(self, up: Tensor, down: Tensor) -> None:
        up, down = (x.detach().to(self.weight.dtype) for x in (up, down))
        if self.up is not None and self.down is not None:
            up, down = torch.cat([self.up, up], 1), torch.cat([self.down, down])
        self.up, self.down = up, down

    def dequantised(self) -> nn.Linear:
        """A plain layer that computes what this one does. Its float32 weight is deferred."""

        def weight() -> Tensor:
            from bitsandbytes.functional import dequantize_4bit

            small = _in_four_bits(self.weight.data).to("cpu")
            whole = dequantize_4bit(small.data, small.quant_state).float()
            if self.up is None or self.down is None:
                return whole
            return whole + self.up.float() @ self.down.float()

        plain = nn.Linear(self.in_features, self.out_features, device="meta")
        plain.weight = nn.Parameter(Deferred.of(plain.weight, weight), requires_grad=False)
        plain.bias = self.bias
        return plain

    def forward(self, states: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        if not self.weight.bnb_quantized:
            self.weight.to(states.device)
        output = matmul_4bit(
            states, self.weight, bias=self.bias, quant_state=self.weight.quant_state
        )
        if self.up is None or self.down is None:
            return output
        return output + nn.functional.linear(nn.functional.linear(states, self.down), self.up)


def _in_four_bits(weight: Tensor) -> Any:
    from bitsandbytes.nn import Params4bit

    return Params4bit(weight, requires_grad=False, quant_type="nf4")
