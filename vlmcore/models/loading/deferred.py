"""A stock network whose weights are deferred, and giving such weights their memory."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from vlmcore.models.source import weight_files
from vlmcore.store.deferred import Deferred, forget, mapped, read


def stored_weights(folder: Path) -> dict[str, Deferred]:
    """Under the names and shapes that the files have."""
    files = map(load_state_dict, weight_files(folder))
    return {name: mapped(tensor) for own in files for name, tensor in own.items()}


def deferred_network(
    auto_class: Any, folder: Path, config: Any, trust_remote_code: bool, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """As `from_pretrained(folder)`, whose conversions are noted and not carried out."""
    with torch.device("meta"):  # an auto class takes no tensors in place of a folder
        chosen = auto_class.from_config(deepcopy(config), trust_remote_code=trust_remote_code)
    config = config if type(chosen.config) is type(config) else config.get_text_config()
    network, report = type(chosen).from_pretrained(
        None, config=config, state_dict=stored_weights(folder), **options
    )
    network.config.name_or_path = folder
    for module in network.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, Deferred):
                setattr(module, name, read(buffer))
    return network, report


def replace_weights(root: nn.Module, change: Callable[[nn.Parameter], Tensor]) -> None:
    """One at a time. Tied weights stay tied, and each trains if it did."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in root.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(weight), []).append((module, name))
    for owners in places.values():
        old = getattr(*owners[0])
        with torch.no_grad():
            new = change(old)
        if not isinstance(new, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for module, name in owners:
            setattr(module, name, new)
    forget()


def cast_later(root: nn.Module, dtype: torch.dtype) -> None:
    """The weights are cast as each is read, so no second copy of them all is ever held."""

    def change(weight: nn.Parameter) -> Tensor:
        if not weight.is_floating_point() or weight.dtype == dtype:
            return weight
        return (weight if isinstance(weight, Deferred) else mapped(weight.detach())).to(dtype)

    replace_weights(root, change)
    for buffer in (x for x in root.buffers() if x.is_floating_point()):
        buffer.data = buffer.to(dtype)


def materialise(root: nn.Module, device: torch.device) -> None:
    """The host holds one weight at a time on its way to a GPU."""

    def change(weight: nn.Parameter) -> Tensor:
        if not isinstance(weight, Deferred):
            return weight
        return read(weight).to(device, copy=weight.requires_grad)  # else it may stay mapped

    replace_weights(root, change)
    root.to(device)


def overwrite(root: nn.Module, values: Mapping[nn.Parameter, Tensor]) -> None:
    """Give those weights these values, in the weights' own dtype."""

    def change(weight: nn.Parameter) -> Tensor:
        if (value := values.get(weight)) is None:
            return weight
        if isinstance(weight, Deferred):
            return (value if isinstance(value, Deferred) else mapped(value)).to(weight.dtype)
        return weight.copy_(read(value))

    replace_weights(root, change)
