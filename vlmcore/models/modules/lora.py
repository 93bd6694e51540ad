"""PEFT's LoRA layer with fewer passes over its output. Its weights and their names stay PEFT's."""

from typing import Any

from peft.tuners.lora import Linear
from torch import Tensor


class LeanLinear(Linear):
    """It scales the `r` numbers between the two factors, where PEFT scales the whole output."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        down, up = self.lora_A["default"], self.lora_B["default"]
        result = self.base_layer(x, *args, **kwargs)
        narrow = down(self.lora_dropout["default"](x.to(down.weight.dtype)))
        return (result + up(narrow * self.scaling["default"])).to(result.dtype)


def is_low_rank(layer: Any) -> bool:
    return not (layer.lora_variant or any(layer.lora_bias.values()))


def make_lean(network: Any) -> None:
    for module in network.modules():
        if type(module) is Linear and is_low_rank(module):
            module.__class__ = LeanLinear
