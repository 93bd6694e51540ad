"""Which of a model's weights train, and the LoRA adapters that are added to it."""

import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from peft import LoraConfig
from torch import nn

from vlmcore.config.train import Lora, Part, TrainSettings
from vlmcore.errors import InputError
from vlmcore.models.base import Model
from vlmcore.models.loading.overlays import continues, inject_lora, own_name, read_overlay
from vlmcore.models.loading.tokens import train_rows
from vlmcore.models.modules.blocks import linear_layers
from vlmcore.models.source import Source

_BIASES = {"none": (), "lora_only": (".base_layer.bias",), "all": (".bias",)}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """What a checkpoint must say for its weights to be put back on the base model."""

    lora: dict[str, Any] | None
    whole_modules: list[str]  # those that train in full beside the adapters
    continues: bool = False  # the adapter below it


def tune(model: Model, settings: TrainSettings, seed: int) -> Tuning:
    """Make exactly the chosen weights trainable."""
    lora: dict[str, Any] | None = None
    if goes_on := bool(settings.lora and settings.lora.same_adapter):
        assert settings.lora
        biases = _BIASES[settings.lora.bias]
        lora = {"peft_type": "LORA"}  # the adapter below has the settings
        for name, parameter in model.network.named_parameters():
            parameter.requires_grad_(".lora_" in name or name.endswith(biases))
    elif settings.lora:
        lora = _peft_settings(model, settings.lora)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            inject_lora(model.network, LoraConfig(**lora))
    adapted = settings.lora.parts if settings.lora else []
    for name, parameter in model.network.named_parameters():
        part = model.part_of(name)
        if part not in settings.parts:
            parameter.requires_grad_(False)
        elif part not in adapted:  # there, PEFT has chosen
            parameter.requires_grad_(True)
    named = model.network.named_parameters()
    if idle := {model.part_of(n) for n, x in named if ".lora_" in n and not x.requires_grad}:
        raise InputError(f"train.lora.parts: the same adapter also adapts the {min(idle)}")
    if lacking := [part for part in settings.parts if part not in model.trained_parts()]:
        raise InputError(f"train.parts: this model has no {lacking[0]} to train")
    if lora and model.tuned_tokens:
        lora["trainable_token_indices"] = train_rows(model.network, model.tuned_tokens)
    return Tuning(lora, _whole_modules(model, adapted) if lora else [], goes_on)


def adapter_to_continue(source: Source, lora: Lora) -> LoraConfig:
    """The config of the last adapter of `source`. The run's own may not say otherwise."""
    own = [folder for folder in source.overlays if not continues(folder)]
    if not (config := own and read_overlay(own[-1])[0]):
        raise InputError("train.lora.same_adapter: model.path names no LoRA adapter")
    found = {"r": config.r, "alpha": config.lora_alpha, "dropout": config.lora_dropout}
    found |= {"dora": config.use_dora, "rslora": config.use_rslora}
    for name, value in (found | {"target_modules": None}).items():
        if getattr(lora, name) not in (value, getattr(type(lora)(), name)):
            has = "its own" if value is None else value
            raise InputError(f"train.lora.{name}: the same adapter goes on with {has}")
    if config.bias != lora.bias:
        raise InputError(f"train.lora.bias: the same adapter goes on with {config.bias}. Set that.")
    config.modules_to_save = config.trainable_token_indices = None
    return config


def trainable(model: Model) -> dict[str, nn.Parameter]:
    named = model.network.named_parameters()
    return {own_name(name): parameter for name, parameter in named if parameter.requires_grad}


def _peft_settings(model: Model, lora: Lora) -> dict[str, Any]:
    linear = [
        name
        for part in lora.parts
        for name in linear_layers(model.network, partial(_is_in, model, part))
    ]
    named = model.network.named_parameters()
    experts = [name for name, weight in named if weight.ndim == 3 and ".experts." in name]
    if lora.experts and not experts:
        raise InputError("train.lora.experts: this model keeps no experts in one parameter")
    targets = linear
    if lora.target_modules not in ([], ["all-linear"]):
        targets = [
            n for wanted in lora.target_modules for n in _named(wanted, linear, experts, lora)
        ]
    if not targets and not lora.experts:
        raise InputError("train.lora: no linear layer of this model is left to adapt")
    return {
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": lora.bias,
        "init_lora_weights": "gaussian" if lora.init == "gaussian" else True,
        "target_modules": sorted(set(targets)),
        **{f"use_{name}": True for name in ("rslora", "dora") if getattr(lora, name)},
        **({"target_parameters": experts} if lora.experts else {}),
    }


def _is_in(model: Model, part: str, name: str) -> bool:
    return model.part_of(name) == part


def _named(wanted: str, linear: list[str], experts: list[str], lora: Lora) -> list[str]:
    if matches := [name for name in linear if f".{name}".endswith(f".{wanted}")]:
        return matches
    if experts and wanted in ("gate_proj", "up_proj", "down_proj"):
        if not lora.experts:
            _warn_of_experts()
        return []
    names = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
    raise InputError(f"train.lora.target_modules: no {wanted!r}. The model has {names}.")


@cache
def _warn_of_experts() -> None:
    log.warning("LoRA leaves this model's experts as they are. Set train.lora.experts: true")


def _whole_modules(model: Model, adapted: list[Part]) -> list[str]:
    """The outermost modules outside the adapted parts in which every weight trains."""
    found: list[str] = []
    for name, module in model.network.named_modules():
        weights = list(module.parameters())
        whole = weights and all(weight.requires_grad for weight in weights)
        inside = any(name.startswith(f"{outer}.") for outer in found)
        listed = isinstance(module, nn.ModuleList)  # PEFT wraps only what can be called
        if whole and not inside and not listed and model.part_of(name) not in adapted:
            found.append(name)
    return found
