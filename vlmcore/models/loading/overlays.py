"""Weights that lie over a base model: LoRA adapters in PEFT's format, and checkpoints."""

import json
import re
import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor

from vlmcore.errors import InputError
from vlmcore.models.loading.deferred import materialise, overwrite, replace_weights
from vlmcore.models.loading.tokens import TOKEN_ROWS
from vlmcore.models.modules.lora import is_low_rank, make_lean
from vlmcore.models.modules.nf4 import Nf4Linear
from vlmcore.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from vlmcore.store.checkpoints import Checkpoint
from vlmcore.store.deferred import Deferred, read
from vlmcore.store.files import MANIFEST, check, read_manifest

PEFT_PREFIX = "base_model.model."
DORA_MAGNITUDE = "lora_magnitude_vector"
PEFT_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
PLAIN_STARTS = (True, False, "gaussian")  # others, such as PiSSA, change the base's weights


def own_name(name: str) -> str:
    """A parameter's name without the levels that PEFT's wrappers add.

    The adapters of one module's several parameters are nested, so their levels tell them apart.
    """
    name = name.replace(".default.", ".")
    return name if ".lora_" in name else re.sub(r"(\.base_layer)+\.", ".", name)


def inject_lora(network: Any, config: LoraConfig) -> None:
    if config.init_lora_weights not in PLAIN_STARTS:
        materialise(network, torch.device("cpu"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|Unsupported layer type")
        inject_adapter_in_model(config, network)
    make_lean(network)
    del network.peft_config  # with it, transformers would save the adapter instead of the model


def merge_lora(network: Any) -> None:
    for name, module in reversed(list(network.named_modules())):  # the innermost first
        if isinstance(module, LoraLayer):
            base = module.get_base_layer()
            if isinstance(base, Nf4Linear) and is_low_rank(module):
                up = module.lora_B["default"].weight * module.scaling["default"]
                base.add(up, module.lora_A["default"].weight)
            elif any(isinstance(weight, Deferred) for weight in base.parameters()):
                _merge_later(network, module)
            else:
                module.merge()
            network.set_submodule(name, base)


def _merge_later(network: Any, layer: Any) -> None:
    """PEFT's own merge, each time that one of the weights which it changes is read."""
    base = layer.get_base_layer()
    layer.base_layer = deepcopy(base)

    def merged(name: str) -> Tensor:
        own = deepcopy(layer)
        replace_weights(own, lambda weight: read(weight).clone())
        own.merge()
        return own.get_base_layer().get_parameter(name).detach()

    names = [getattr(layer, "parameter_name", "weight"), *["bias"] * any(layer.lora_bias.values())]
    weights = {name: base.get_parameter(name) for name in names}
    values = {x: Deferred.of(x, partial(merged, name)) for name, x in weights.items()}
    # An adapted table may be tied to the head, which lies outside this layer.
    is_tied = base in (network.get_input_embeddings(), network.get_output_embeddings())
    overwrite(network if is_tied else base, values)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() or bool(Checkpoint(folder).manifest["lora"])


def continues(folder: Path) -> bool:
    """Whether it holds later weights of the adapter below it, and not an adapter of its own."""
    return (folder / MANIFEST).exists() and bool(read_manifest(folder / MANIFEST).get("continues"))


def apply_overlay(network: Any, folder: Path) -> None:
    lora, tensors = read_overlay(folder)
    if is_new := not continues(folder):
        merge_lora(network)
    token_ids = None
    if lora:
        # Trained rows replace the table's own, so they need no wrapper.
        token_ids, lora.trainable_token_indices = lora.trainable_token_indices, None
        lora.modules_to_save = None  # their weights go straight into the model's own modules
        try:
            if is_new:
                inject_lora(network, lora)
        except ValueError as error:
            raise InputError(f"the adapter in {folder} does not fit the model: {error}") from error
    else:
        for name, module in network.named_modules():
            if isinstance(module, Nf4Linear) and f"{name}.weight" in tensors:
                module.up = module.down = None  # the new weight has that adapter in it
    parameters = {own_name(n): p for n, p in network.named_parameters(remove_duplicate=False)}
    unfilled = {name for name in parameters if ".lora_" in name and is_new}
    values = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if token_ids and last == TOKEN_ROWS and f"{module}.weight" in parameters:
            name = f"{module}.weight"
            tensor = _with_rows(parameters[name], tensor, module, token_ids, folder)
        if name not in parameters or parameters[name].shape != tensor.shape:
            raise InputError(f"{folder} holds {name}, which matches no weight of the model")
        values[parameters[name]] = tensor
        unfilled.discard(name)
    if unfilled:
        raise InputError(f"{folder} lacks {len(unfilled)} adapter weights, such as {min(unfilled)}")
    overwrite(network, values)


def _with_rows(table: Tensor, rows: Tensor, module: str, ids: Any, folder: Path) -> Tensor:
    """PEFT gives `ids` as one list, or as a list for each ending of a module's name."""
    if isinstance(ids, dict):
        ids = next((own for ending, own in ids.items() if module.endswith(ending)), [])
    if rows.shape != (len(ids), table.shape[1]) or max(ids) >= len(table):
        raise InputError(f"{folder} holds token rows for {module} that do not fit the model")
    return read(table).detach().index_copy(0, torch.tensor(ids), read(rows).to(table.dtype))


def _from_peft(name: str) -> str:
    name = own_name(name.removeprefix(PEFT_PREFIX)).replace(PEFT_TOKEN_ROWS, TOKEN_ROWS)
    return f"{name}.weight" if name.endswith(DORA_MAGNITUDE) else name


def read_overlay(folder: Path) -> tuple[LoraConfig | None, Mapping[str, Tensor]]:
    """What the folder adds to the overlays below it, by the model's own names."""
    if (folder / MANIFEST).exists() and "lora" in (manifest := check(folder, read="weights-*")):
        lora, whole = manifest["lora"], manifest["whole_modules"] or None
        return lora and LoraConfig(**lora, modules_to_save=whole), Checkpoint(folder).deferred()
    if (folder / MANIFEST).exists():
        check(folder, read=ADAPTER_WEIGHTS)
    kind = json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("peft_type")
    if kind != "LORA":
        raise InputError(f"{folder} holds a {kind} adapter, and vlmflow reads LoRA only")
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig.from_pretrained(folder)
    return config, {_from_peft(name): x for name, x in load_file(folder / ADAPTER_WEIGHTS).items()}
