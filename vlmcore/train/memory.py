"""Estimates what a model needs of a device, to settle the `auto` values of `compute`."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from vlmcore.config.compute import Compute, Strategy
from vlmcore.errors import InputError
from vlmcore.hardware import Hardware
from vlmcore.models.base import Model, Stack

GIB = 2**30
_USABLE = 0.88  # the rest goes to the CUDA context, communication buffers and fragmentation
_HEAD_BYTES = 3 * GIB  # one chunk of logits, its softmax and its gradient
_EFFICIENT_PACK = {"gpu": 4096, "cpu": 1024}
_LARGEST_PACK = {"gpu": 16384, "cpu": 2048}


@dataclass(frozen=True)
class Footprint:
    weights: int
    trained: int
    gathered: int  # weights that a sharded rank holds whole at one time
    number_bytes: int
    stacks: list[Stack]

    @classmethod
    def of(cls, model: Model, dtype: str) -> Self:
        """`model` may be a skeleton."""
        weights = sum(weight.numel() for weight in model.parameters())
        blocks = [sum(weight.numel() for weight in block.parameters()) for block in model.blocks()]
        return cls(
            weights=weights,
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            gathered=weights - sum(blocks) + 2 * max(blocks, default=0),
            number_bytes=2 if dtype == "bfloat16" else 4,
            stacks=model.stacks(),
        )

    def state_bytes(self, strategy: Strategy, ranks: int, offload: bool) -> int:
        size = self.number_bytes
        weights, gradients = self.weights * size, self.trained * size
        # Adam's two moments, and under bfloat16 the master weights and their gradients too.
        optimizer = 0 if offload else self.trained * (16 if size == 2 else 8)
        if strategy in ("single", "ddp"):
            return weights + gradients * (2 if ranks > 1 else 1) + optimizer
        if strategy == "zero2":
            return weights + (2 * gradients + optimizer) // ranks
        return (weights + 2 * gradients + optimizer) // ranks + 2 * self.gathered * size

    def token_bytes(self, checkpointing: float) -> int:
        """With that share of the layers checkpointed."""
        kept = 0
        for stack in self.stacks:
            again = math.ceil(checkpointing * stack.layers)
            kept += again * stack.input_numbers + (stack.layers - again) * stack.all_numbers
        return self.number_bytes * (kept + 2 * max(stack.all_numbers for stack in self.stacks))


@dataclass(frozen=True)
class Choice:
    compute: Compute  # with no `auto` left
    footprint: Footprint
    bytes_needed: int
    fits: bool
    why: str


def choose_for_training(
    footprint: Footprint, compute: Compute, hardware: Hardware, longest: int, images: bool
) -> Choice:
    """The first strategy that fits, then activation checkpointing, then offload, as needed."""
    kind = "gpu" if hardware.gpus else "cpu"
    if compute.strategy == "single" and hardware.count > 1:
        raise InputError(f"compute.strategy: single is for one device, and this run has {hardware}")
    strategies: list[Strategy] = ["single"] if hardware.count == 1 else ["ddp", "zero2", "zero3"]
    if compute.strategy != "auto":
        strategies = [compute.strategy]
    smallest = _EFFICIENT_PACK[kind] if compute.pack_tokens == "auto" else compute.pack_tokens
    offloads = _options(compute.offload if hardware.gpus else compute.offload is True)
    checkpointings = _options(compute.activation_checkpointing)
    for offload, checkpointing, strategy in product(offloads, checkpointings, strategies):
        state = footprint.state_bytes(strategy, hardware.count, offload) + _HEAD_BYTES
        room = int((hardware.memory * _USABLE - state) / footprint.token_bytes(checkpointing))
        if fits := room >= max(longest, smallest):
            break
    tokens = compute.pack_tokens
    if tokens == "auto":
        tokens = max(512, min(_LARGEST_PACK[kind], room // 512 * 512))
    needed = state + max(tokens, longest) * footprint.token_bytes(checkpointing)
    why = f"{strategy} needs about {needed / GIB:.1f} of {hardware.memory / GIB:.1f} GiB a device"
    if not fits:
        why += ", which may not fit. Try train.lora, or more devices"
    elif offload and compute.offload == "auto":
        why += ", with the optimizer offloaded since it would not fit"
    elif lacking := strategies[: strategies.index(strategy)]:
        why += f", and {' and '.join(lacking)} would not fit"
    elif compute.strategy == "auto" and hardware.count > 1:
        why += ", so nothing needs sharding"
    workers = compute.loader_workers
    if workers == "auto":
        workers = min(4, hardware.threads - 1) if hardware.gpus else 0
        workers = max(1, workers) if images else min(1, workers)
    settled: dict[str, object] = {"strategy": strategy, "activation_checkpointing": checkpointing}
    settled |= {"pack_tokens": tokens, "loader_workers": workers, "devices": hardware.count}
    settled["offload"] = offload
    return Choice(compute.model_copy(update=settled), footprint, needed, fits, why)


def _options(setting: float | str) -> list[Any]:
    return [False, True] if isinstance(setting, str) else [setting]


def precompute_pack_tokens(compute: Compute, on_gpu: bool) -> int:
    """No estimate is needed here: a worker that runs out of memory halves its packs."""
    if compute.pack_tokens != "auto":
        return compute.pack_tokens
    return _LARGEST_PACK["gpu" if on_gpu else "cpu"]
