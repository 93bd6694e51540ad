"""Writing LoRA weights as a PEFT adapter that gives the trained model on its stock base."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from vlmcore.models.families.registry import family_of
from vlmcore.models.loading.overlays import (
    DORA_MAGNITUDE,
    PEFT_PREFIX,
    PEFT_TOKEN_ROWS,
    PLAIN_STARTS,
    continues,
    read_overlay,
)
from vlmcore.models.loading.tokens import TOKEN_ROWS
from vlmcore.models.source import ADAPTER_WEIGHTS, Source
from vlmcore.store.deferred import read
from vlmcore.store.files import MANIFEST
from vlmcore.store.moving import hub_name

_FACTORS = (".lora_A.weight", ".lora_B.weight")
# Any other setting of PEFT's may make an update something other than a scale times B A.
_PLAIN_SETTINGS = {
    *("r", "lora_alpha", "lora_dropout", "bias", "init_lora_weights", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("trainable_token_indices", "base_model_name_or_path", "revision", "auto_mapping"),
    *(
        "target_parameters",
        "fan_in_fan_out",
        "use_rslora",
        "use_dora",
        "task_type",
        "inference_mode",
        "peft_version",
    ),
}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's config and weights, under PEFT's names."""

    config: LoraConfig
    tensors: dict[str, Tensor]  # by the model's own names

    @property
    def adapted(self) -> set[str]:
        return {name.partition(".lora_")[0] for name in self.tensors if ".lora_" in name}

    def followed_by(self, later: "Adapter") -> "Adapter":
        """With the weights that it was trained on to."""
        whole = {*(self.config.modules_to_save or ()), *(later.config.modules_to_save or ())}
        rows = self.config.trainable_token_indices or later.config.trainable_token_indices
        config = copy(self.config)
        config.modules_to_save, config.trainable_token_indices = sorted(whole) or None, rows
        return Adapter(config, self.tensors | later.tensors)

    def write(self, base: Source, folder: Path) -> None:
        config, adapted, family = self.config, self.adapted, family_of(base)
        config.base_model_name_or_path = str(base.folder)
        if name := hub_name(base.folder):
            config.base_model_name_or_path = name
            config.revision = base.folder.name
        # With this, `AutoPeftModel` finds the base's class, and fetches it at that revision.
        mapping = {"base_model_class": family.auto_class.__name__, "parent_library": "transformers"}
        config.save_pretrained(folder, auto_mapping_dict=mapping)

        def peft_name(name: str) -> str:
            module, _, last = name.rpartition(".")
            if module.endswith(DORA_MAGNITUDE):
                return PEFT_PREFIX + module
            if last == TOKEN_ROWS:
                return f"{PEFT_PREFIX}{module}.{PEFT_TOKEN_ROWS}"
            return PEFT_PREFIX + (f"{module}.base_layer.{last}" if module in adapted else name)

        # transformers unties a weight as it loads it, so each of a tied weight's names needs it.
        tensors, first_names = dict(self.tensors), dict[Tensor, str]()
        for name, weight in family.skeleton(base).network.named_parameters(remove_duplicate=False):
            if (first := first_names.setdefault(weight, name)) != name and first in tensors:
                tensors[name] = tensors[first].clone()
        renamed = {peft_name(name): tensor for name, tensor in tensors.items()}
        save_file(renamed, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def as_one_adapter(overlays: Sequence[Path]) -> Adapter | None:
    """The adapter that does to the stock base what all the overlays do, if there is one."""
    adapters: list[Adapter] = []
    for folder in overlays:
        config, tensors = read_overlay(folder)
        if config is None or not _is_plain(config):
            return None
        adapter = Adapter(config, {name: read(tensor) for name, tensor in tensors.items()})
        is_foreign = not (folder / MANIFEST).exists()
        if is_foreign and not all(".lora_" in name for name in adapter.tensors):
            return None
        if continues(folder):
            rows = [own.config.trainable_token_indices for own in (adapters[-1], adapter)]
            if all(rows) and rows[0] != rows[1]:
                return None
            adapter = adapters.pop().followed_by(adapter)
        adapters.append(adapter)
    if len(adapters) > 1 and any(adapter.config.use_dora for adapter in adapters):
        return None
    if len(adapters) > 1 and any(adapter.config.target_parameters for adapter in adapters):
        return None  # each expert's ranks lie side by side, so those of two adapters do not stack
    whole = _stacked(adapters) if len(adapters) > 1 else adapters[0]
    # PEFT cannot both adapt a module and replace it.
    replaced = whole.config.modules_to_save or []
    return None if any(_is_inside(module, replaced) for module in whole.adapted) else whole


def _is_plain(config: LoraConfig) -> bool:
    default = LoraConfig().to_dict()
    changed = {name for name, value in config.to_dict().items() if value != default[name]}
    return changed <= _PLAIN_SETTINGS and config.init_lora_weights in PLAIN_STARTS


def _stacked(adapters: list[Adapter]) -> Adapter:
    """The ranks add up: s B A + s' B' A' = [s B, s' B'] [A; A']. Of other weights the last wins."""
    rank = sum(adapter.config.r for adapter in adapters)
    tensors: dict[str, Tensor] = {}
    rows: dict[str, dict[int, Tensor]] = defaultdict(dict)
    start = 0
    for adapter in adapters:
        config, own = adapter.config, slice(start, start + adapter.config.r)
        scale = config.lora_alpha / config.r ** (0.5 if config.use_rslora else 1)
        for name, tensor in adapter.tensors.items():
            module, _, last = name.rpartition(".")
            if name.endswith(_FACTORS[0]):
                tensors.setdefault(name, torch.zeros(rank, tensor.shape[1]))[own] = tensor
            elif name.endswith(_FACTORS[1]):
                tensors.setdefault(name, torch.zeros(len(tensor), rank))[:, own] = (
                    scale * tensor.float()
                )
            elif last == TOKEN_ROWS:
                rows[module].update(
                    zip(config.trainable_token_indices[module], tensor, strict=True)
                )
            else:
                tensors[name] = tensor
        start = own.stop
    tensors |= {f"{module}.{TOKEN_ROWS}": torch.stack([*x.values()]) for module, x in rows.items()}
    replaced = {module for x in adapters for module in x.config.modules_to_save or ()}
    biases = {adapter.config.bias for adapter in adapters}
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted({module for adapter in adapters for module in adapter.adapted}),
        bias=next(bias for bias in ("all", "lora_only", "none") if bias in biases),
        modules_to_save=sorted(m for m in replaced if not _is_inside(m, replaced - {m})) or None,
        trainable_token_indices={module: list(by_id) for module, by_id in rows.items()} or None,
    )
    return Adapter(config, tensors)


def _is_inside(module: str, outer: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in outer)
