"""The repeated blocks of a stock network, and the linear layers in them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

_ROUTER = re.compile(r"(^|\.)(router|gate)(\.|$)")
_READ_BY_MAMBA = ("out_proj", "dt_proj", "x_proj")


def blocks_by_stack(network: Any) -> Iterator[list[nn.Module]]:
    names = set(network._no_split_modules or ())
    for module in network.modules():
        if isinstance(module, nn.ModuleList):
            yield [
                block
                for block in module
                if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in names
            ]


def linear_layers(network: Any, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    """Those that an adapter can stand in for: the blocks', or all where there are no blocks."""
    blocks = (block for stack in blocks_by_stack(network) for block in stack)
    in_blocks = {module for block in blocks for module in block.modules()}
    head = network.get_output_embeddings()
    found = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and is_wanted(name)
        if not _ROUTER.search(name) and not _is_read_directly(network, name)
    }
    return {name: module for name, module in found.items() if module in in_blocks} or found


def _is_read_directly(network: Any, name: str) -> bool:
    """Some owners use a layer's weight without calling it, so an adapter would do nothing."""
    path, _, last = name.rpartition(".")
    owner = network.get_submodule(path)
    is_mamba = hasattr(owner, "A_log") and hasattr(owner, "D")
    return isinstance(owner, nn.MultiheadAttention) or (is_mamba and last in _READ_BY_MAMBA)
