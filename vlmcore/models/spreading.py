"""A frozen model on one device, or with its language model's layers spread over several.

All else stays on the first device, to which each layer hands its output back. So no other code
needs to know where a layer is.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vlmcore.hardware import FIRST_DEVICE_SPARES
from vlmcore.kernels.attention import Attention, Call, Packed
from vlmcore.models.base import Model
from vlmcore.models.loading.deferred import materialise


def place(model: nn.Module, devices: Sequence[torch.device]) -> None:
    first = devices[0]
    elsewhere = _divide(model, devices) if isinstance(model, Model) else {}
    blocks = {name: model.get_submodule(name) for name in elsewhere}
    for name in blocks:
        model.set_submodule(name, nn.Identity())
    materialise(model, first)
    for name, block in blocks.items():
        model.set_submodule(name, block)
        materialise(block, elsewhere[name])
        block.register_forward_pre_hook(partial(_enter, first, elsewhere[name]), with_kwargs=True)
        block.register_forward_hook(lambda _block, _args, output: _moved(output, first))


def _divide(model: Model, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """The layers that leave the first device, by name. The last ones fill the last device."""
    blocks, sizes = set(model.blocks()), dict[str, int]()
    for name, module in model.network.named_modules():
        is_inner = any(name.startswith(f"{outer}.") for outer in list(sizes)[-1:])
        if module in blocks and model.part_of(name) == "language_model" and not is_inner:
            sizes[name] = _numbers(module)
    each = _numbers(model) / len(devices) * (1 + FIRST_DEVICE_SPARES / len(devices))
    homes, filled = {}, 0
    for name, size in reversed(sizes.items()):
        if (index := len(devices) - 1 - int((filled + size / 2) // each)) > 0:
            homes[f"network.{name}"] = devices[index]
        filled += size
    return homes


def _numbers(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def _enter(first: torch.device, own: torch.device, _: nn.Module, args: Any, kwargs: Any) -> Any:
    args, kwargs = _moved((args, kwargs), own)
    if hasattr(shared := kwargs.get("shared_kv_states"), "to"):  # Gemma's, which moves in place
        shared.to(own)
    attention = kwargs.get("pack_attention")
    if isinstance(attention, Packed):
        kwargs["pack_attention"] = replace(attention, offsets=attention.offsets.to(own))
    elif attention is not None:  # its masks, and a decoder's keys and values, are on the first
        kwargs["pack_attention"] = partial(_attend_on, first, attention)
    return args, kwargs


def _attend_on(
    device: torch.device, attention: Attention, q: Tensor, k: Tensor, v: Tensor, call: Call
) -> Tensor:
    return attention(q.to(device), k.to(device), v.to(device), call).to(q.device)
