"""Estimates what a model needs of a device, to settle the `auto` values of `compute`."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

from vlmcore.config.compute import Compute, Strategy
from vlmcore.errors import InputError
from vlmcore.hardware import GIB, Hardware
from vlmcore.kernels.logprobs import CHUNK_LOGITS
from vlmcore.models.base import Model, Stack
from vlmcore.models.modules.nf4 import BYTES_A_WEIGHT
from vlmcore.models.sizes import NUMBER_BYTES

_USABLE = 0.88  # the rest goes to the CUDA context, communication buffers and fragmentation
_PROCESS_BYTES = 4 * GIB  # on the host: a GPU rank's libraries, buffers and loaders
_ZERO3_AT_ONCE = 10**9
SHARDING = ("zero3", "fsdp")
_EFFICIENT_PACK = {"gpu": 4096, "cpu": 1024}
_LARGEST_PACK = {"gpu": 16384, "cpu": 2048}


@dataclass(frozen=True)
class Footprint:
    """The counts of a model's weights and activations."""

    weights: int
    trained: int
    gathered: int  # weights that a sharded rank holds whole at one time
    number_bytes: int
    stacks: list[Stack]
    quantisable: int = 0  # of the weights
    is_quantised: bool = False
    logits: int = 0  # a token, where the head is not chunked
    unshardable: str = ""  # why not
    moments: int = 2
    vocabulary: int = 2**17
    largest: int = 0  # of the weights, which pass through the host one at a time

    @classmethod
    def of(cls, model: Model, dtype: str, is_quantised: bool = False) -> Self:
        """`model` may be a skeleton."""
        linear = model.quantisable(model.network)
        vocabulary = model.network.config.get_text_config().vocab_size
        weights = sum(weight.numel() for weight in model.parameters())
        blocks = [sum(weight.numel() for weight in block.parameters()) for block in model.blocks()]
        return cls(
            weights=weights,
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            gathered=weights - sum(blocks) + 2 * max(blocks, default=0),
            number_bytes=NUMBER_BYTES[dtype],
            stacks=model.stacks(),
            quantisable=sum(x.weight.numel() for name, x in linear.items() if ".lora_" not in name),
            is_quantised=is_quantised,
            logits=0 if model.route.head == "chunked" else vocabulary,
            vocabulary=vocabulary,
            largest=max(weight.numel() for weight in model.parameters()),
            unshardable=model.route.unshardable,
        )

    @property
    def weight_bytes(self) -> int:
        small = self.quantisable * self.is_quantised
        return (self.weights - small) * self.number_bytes + int(small * BYTES_A_WEIGHT)

    @property
    def why_not_sharded(self) -> str:
        return (
            "model.quantize keeps its weights in 4 bits" if self.is_quantised else self.unshardable
        )

    def state_bytes(self, strategy: Strategy, ranks: int, offload: bool) -> int:
        size = self.number_bytes
        weights, gradients = self.weight_bytes, self.trained * size
        # The moments, and under bfloat16 the master weights and their gradients too.
        optimizer = 0 if offload else self.trained * (4 * self.moments + 8 * (size == 2))
        if strategy in ("single", "ddp"):
            return weights + gradients * (2 if ranks > 1 else 1) + optimizer
        if strategy == "zero2":
            return weights + (2 * gradients + optimizer) // ranks
        passing = 2 * self.gathered * size
        if strategy == "zero3":  # it keeps so many weights gathered, and steps so many at once
            passing = max(passing, size * min(self.weights, _ZERO3_AT_ONCE))
            passing += 0 if offload else 4 * min(self.trained // ranks, _ZERO3_AT_ONCE)
        return (weights + 2 * gradients + optimizer) // ranks + passing

    def head_bytes(self, tokens: int = CHUNK_LOGITS) -> int:
        """One chunk of logits, its softmax and its gradient."""
        return 12 * min(CHUNK_LOGITS, tokens * self.vocabulary)

    def offloaded_bytes(self, strategy: Strategy, ranks: int) -> int:
        """A rank's master weights, summed gradients and moments."""
        sharers = 1 if strategy in ("single", "ddp") else ranks
        return self.trained * (8 + 4 * self.moments) // sharers

    def token_bytes(self, checkpointing: float) -> int:
        """With that share of the layers checkpointed."""
        kept = 0
        for stack in self.stacks:
            again = math.ceil(checkpointing * stack.layers)
            kept += again * stack.input_numbers + (stack.layers - again) * stack.all_numbers
        kept += 2 * max(stack.all_numbers for stack in self.stacks)
        return self.number_bytes * (kept + 2 * self.logits) + 8 * self.logits


@dataclass(frozen=True)
class Choice:
    """The settled `compute`, the memory that it needs, and why it was chosen."""

    compute: Compute  # with no `auto` left
    footprint: Footprint
    bytes_needed: int
    fits: bool
    why: str
    host_bytes: int = 0  # on each node
    host_fault: str | None = None  # why a node cannot hold it
    own_savings: tuple[str, ...] = ()  # of the step's kind

    def savings(self) -> list[str]:
        """The settings that would save memory, and are not on yet."""
        own = self.compute
        could_shard = own.strategy in ("ddp", "zero2") and not self.footprint.why_not_sharded
        untried = {
            "compute.activation_checkpointing=true": own.activation_checkpointing != 1,
            "compute.offload=true": not own.offload,
            "compute.strategy=zero3": could_shard,
        }
        return [*self.own_savings, *(setting for setting, is_off in untried.items() if is_off)]

    def idle_bytes(self, hardware: Hardware) -> int:
        """What a device has free between steps."""
        own: Any = self.compute
        state = self.footprint.state_bytes(own.strategy, hardware.count, own.offload)
        return int(hardware.memory * _USABLE) - state


def choose_for_training(
    footprint: Footprint, compute: Compute, hardware: Hardware, longest: int, images: bool
) -> Choice:
    """The first strategy that fits, then activation checkpointing, then offload, as needed."""
    kind = "gpu" if hardware.gpus else "cpu"
    if compute.strategy == "single" and hardware.count > 1:
        raise InputError(f"compute.strategy: single is for one device, and this run has {hardware}")
    if compute.strategy in SHARDING and (why := footprint.why_not_sharded):
        raise InputError(
            f"compute.strategy: {compute.strategy} cannot shard this model, since {why}. Use ddp "
            "or zero2."
        )
    strategies = _strategies(footprint, compute, hardware)
    offload, checkpointing, strategy, state, room, fits = _first_to_fit(
        footprint, compute, hardware, longest
    )
    tokens = compute.pack_tokens
    if tokens == "auto":
        tokens = max(512, min(_LARGEST_PACK[kind], room // 512 * 512))
    most = max(tokens, longest)
    needed = state + footprint.head_bytes(most) + most * footprint.token_bytes(checkpointing)
    why = f"{strategy} needs about {needed / GIB:.1f} of {hardware.memory / GIB:.1f} GiB a device"
    if not fits:
        why += f", which may not fit. Try {_remedy(footprint, compute, hardware, longest)}"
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
    compute = compute.model_copy(update=settled)
    return Choice(compute, footprint, needed, fits, why, *_on_host(footprint, compute, hardware))


def _on_host(footprint: Footprint, compute: Compute, hardware: Hardware) -> tuple[int, str | None]:
    """What a node should have. It is refused only if it lacks room for what is certain."""
    strategy: Any = compute.strategy
    if hardware.gpus:
        certain = footprint.offloaded_bytes(strategy, hardware.count) if compute.offload else 0
        likely = certain + _PROCESS_BYTES + 8 * footprint.largest
    else:
        certain = footprint.weight_bytes // (hardware.count if strategy in SHARDING else 1)
        certain += footprint.offloaded_bytes(strategy, hardware.count) // 2  # the least state
        likely = (
            footprint.state_bytes(strategy, hardware.count, offload=False) + footprint.head_bytes()
        )
    certain, likely = (hardware.on_each_node * size for size in (certain, likely))
    if not hardware.host_memory or certain <= hardware.host_memory:
        return likely, None
    what = "offloaded optimizer" if hardware.gpus else "model and optimizer"
    return likely, (
        f"under {strategy}, the {what} would take at least {certain / GIB:,.0f} GiB of host memory "
        f"on a node that has {hardware.host_memory / GIB:,.0f}. Try train.lora, more nodes, or a "
        "larger host"
    )


class _Attempt(NamedTuple):
    offload: bool
    checkpointing: float
    strategy: Strategy
    state_bytes: int
    room: int  # for tokens
    fits: bool


def _strategies(footprint: Footprint, compute: Compute, hardware: Hardware) -> list[Strategy]:
    if compute.strategy != "auto":
        return [compute.strategy]
    if hardware.count == 1:
        return ["single"]
    return ["ddp", "zero2"] if footprint.why_not_sharded else ["ddp", "zero2", "zero3"]


def _first_to_fit(
    footprint: Footprint, compute: Compute, hardware: Hardware, longest: int
) -> _Attempt:
    """Or else the last."""
    smallest = compute.pack_tokens
    if smallest == "auto":
        smallest = _EFFICIENT_PACK["gpu" if hardware.gpus else "cpu"]
    for offload, checkpointing, strategy in product(
        _options(compute.offload if hardware.gpus else compute.offload is True),
        _options(compute.activation_checkpointing),
        _strategies(footprint, compute, hardware),
    ):
        state = footprint.state_bytes(strategy, hardware.count, offload)
        free = hardware.memory * _USABLE - state - footprint.head_bytes()
        room = int(free / footprint.token_bytes(checkpointing))
        if fits := room >= max(longest, smallest):
            break
    return _Attempt(offload, checkpointing, strategy, state, room, fits)


def _remedy(footprint: Footprint, compute: Compute, hardware: Hardware, longest: int) -> str:
    """The least change that would fit. LoRA trains about a hundredth of the weights."""
    changes = {}
    if footprint.trained > footprint.weights / 10:
        changes["train.lora"] = footprint = replace(footprint, trained=footprint.weights // 100)
    if not footprint.is_quantised and compute.strategy not in SHARDING:
        name = " with ".join([*changes, "model.quantize: nf4"])
        changes[name] = replace(footprint, is_quantised=True)
    fitting = (
        x for x, own in changes.items() if _first_to_fit(own, compute, hardware, longest).fits
    )
    return f"{next(fitting, 'a lower data.max_length, a smaller model')}, or more devices"


def _options(setting: float | str) -> list[Any]:
    return [False, True] if isinstance(setting, str) else [setting]


def precompute_pack_tokens(compute: Compute, on_gpu: bool) -> int:
    """No estimate is needed here: a worker that runs out of memory halves its packs."""
    if compute.pack_tokens != "auto":
        return compute.pack_tokens
    return _LARGEST_PACK["gpu" if on_gpu else "cpu"]
