"""Which of a model's weights train, and the LoRA adapters that are added to it."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from peft import LoraConfig
from torch import nn

from vlmcore.config.train import Lora, Train
from vlmcore.errors import InputError
from vlmcore.models.base import Model
from vlmcore.models.overlays import inject_lora, own_name
from vlmcore.models.tokens import train_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """What a checkpoint must say for its weights to be put back on the base model."""

    lora: dict[str, Any] | None
    whole_modules: list[str]  # those that train in full beside the adapters


def tune(model: Model, settings: Train, seed: int) -> Tuning:
    """Make exactly the chosen weights trainable."""
    lora = None
    if settings.lora:
        lora = _peft_settings(model, settings.lora)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            inject_lora(model.network, LoraConfig(**lora))
    for name, parameter in model.network.named_parameters():
        part = model.part_of(name)
        if part not in settings.parts:
            parameter.requires_grad_(False)
        elif not (lora and part == "language_model"):  # there, PEFT has chosen
            parameter.requires_grad_(True)
    if lora and model.tuned_tokens:
        lora["trainable_token_indices"] = train_rows(model.network, model.tuned_tokens)
    return Tuning(lora, _whole_modules(model) if lora else [])


def trainable(model: Model) -> dict[str, nn.Parameter]:
    named = model.network.named_parameters()
    return {own_name(name): parameter for name, parameter in named if parameter.requires_grad}


def _peft_settings(model: Model, lora: Lora) -> dict[str, Any]:
    in_blocks = {module for block in model.blocks() for module in block.modules()}
    head = model.network.get_output_embeddings()
    linear = [
        name
        for name, module in model.network.named_modules()
        if isinstance(module, nn.Linear) and model.part_of(name) == "language_model"
        if (module in in_blocks if in_blocks else module is not head)
    ]
    targets = linear
    if lora.target_modules not in ([], ["all-linear"]):
        has_experts = any(name.endswith(".experts") for name, _ in model.network.named_modules())
        targets = [n for wanted in lora.target_modules for n in _named(wanted, linear, has_experts)]
    if not targets:
        raise InputError("train.lora: no linear layer of this model is left to adapt")
    return {
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": lora.bias,
        "init_lora_weights": "gaussian" if lora.init == "gaussian" else True,
        "target_modules": sorted(set(targets)),
    }


def _named(wanted: str, linear: list[str], has_experts: bool) -> list[str]:
    if matches := [name for name in linear if f".{name}".endswith(f".{wanted}")]:
        return matches
    if has_experts and wanted in ("gate_proj", "up_proj", "down_proj"):
        _warn_of_experts()
        return []
    names = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
    raise InputError(f"train.lora.target_modules: no {wanted!r}. The model has {names}.")


@cache
def _warn_of_experts() -> None:
    log.warning("LoRA leaves this model's experts as they are, since they are not linear layers")


def _whole_modules(model: Model) -> list[str]:
    """The outermost modules outside the language model in which every weight trains."""
    found: list[str] = []
    for name, module in model.network.named_modules():
        weights = list(module.parameters())
        whole = weights and all(weight.requires_grad for weight in weights)
        inside = any(name.startswith(f"{outer}.") for outer in found)
        listed = isinstance(module, nn.ModuleList)  # PEFT wraps only what can be called
        if whole and not inside and not listed and model.part_of(name) != "language_model":
            found.append(name)
    return found
