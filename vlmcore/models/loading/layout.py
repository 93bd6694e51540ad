"""A network's weights under the names and shapes of the checkpoint that it was read from.

Serving engines read the publisher's layout. `save_pretrained` alone leaves some transposes
undone, and drops tied copies and the heads that the model class has no use for.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import (
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save

from vlmcore.models.loading.deferred import stored_weights
from vlmcore.models.source import Source
from vlmcore.store.tensor_files import write_tensors

FILE_BYTES = 5 * 10**9


def in_source_layout(network: Any, source: Source) -> dict[str, Tensor]:
    """Shapes differ only where tokens were added."""
    state = network.state_dict()
    reverted = revert_weight_conversion(network, dict(state))
    renamings = [c for c in network._weight_conversions if isinstance(c, WeightRenaming)]
    weights = {}
    for name, original in stored_weights(source.folder).items():
        loaded_as, _ = rename_source_key(name, renamings, [], network.base_model_prefix, state)
        tensor = reverted.get(name, state.get(loaded_as, state.get(name)))
        if tensor is None:  # the model has no use for it
            tensor = original.to(network.dtype) if original.is_floating_point() else original
        elif tensor.ndim == 3 and tensor.shape != original.shape == tensor.mT.shape:
            tensor = tensor.mT  # fused experts
        weights[name] = tensor
    # What the checkpoint was allowed to lack may have been trained since.
    placed = {tensor.data_ptr() for tensor in weights.values()}
    weights |= {name: x for name, x in reverted.items() if x.data_ptr() not in placed}
    # The order decides the shards, and so the model's fingerprint.
    return {name: weights[name] for name in (*reverted, *weights) if name in weights}


def write_config(network: Any, folder: Path) -> None:
    """As `save_pretrained` would, with any code that the model comes with."""
    parts = (getattr(network.config, name) for name in network.config.sub_configs)
    for config in filter(None, (network.config, *parts)):
        config.dtype = str(network.dtype).removeprefix("torch.")
    network.config.architectures = [type(network).__name__]
    if network.is_remote_code():
        custom_object_save(network, folder, config=network.config)
    network.config.save_pretrained(folder)


def write_weights(weights: Mapping[str, Tensor], folder: Path) -> None:
    """In the files that transformers would write, one tensor at a time."""
    split = split_state_dict_into_shards_factory(
        dict(weights),
        get_storage_size=lambda tensor: tensor.numel() * tensor.element_size(),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: weights[name] for name in names}, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
