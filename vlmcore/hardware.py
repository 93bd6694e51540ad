"""The devices that a run will use."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from vlmcore.config.compute import Compute
from vlmcore.config.placement import find_placement
from vlmcore.errors import InputError

if TYPE_CHECKING:  # a node that only starts workers and ranks needs no torch
    import torch

GIB = 2**30
_ASSUMED_GPU_BYTES = 80 * 10**9  # for `plan`. A step asks the nodes that it is given.
_ASSUMED_GPU_FLOPS, _CPU_FLOPS = 490e12, 20e9  # an H100's, and a CPU process's
# Of a device's even share of a model that is spread: the first also holds the logits and the cache.
FIRST_DEVICE_SPARES = 0.3
_FOR_WEIGHTS = 0.85  # of a card that runs a frozen model


class DriverError(InputError):
    """There are GPUs, which torch cannot use. A run does not fall back to the CPU then."""


@dataclass(frozen=True)
class Hardware:
    """`count` processes: one on each of `gpus`, or on the CPU where there are none."""

    count: int
    memory: int  # bytes for each process
    gpus: tuple[str, ...] = ()  # UUIDs, which mean the same in every process
    nodes: int = 1
    cpus: int | None = None  # of all the nodes. By default, this machine's.
    host_memory: int | None = None  # of each node, if it is known
    bfloat16: bool = True  # whether every GPU computes in it
    flops: float = 0  # about how many operations a second all the devices reach in a model

    @classmethod
    def joined(cls, nodes: Sequence["Hardware"]) -> "Hardware":
        return cls(
            count=sum(node.count for node in nodes),
            memory=min(node.memory for node in nodes),
            gpus=tuple(gpu for node in nodes for gpu in node.gpus),
            nodes=len(nodes),
            cpus=sum(node.cpus or cpu_count() for node in nodes),
            host_memory=min(filter(None, (node.host_memory for node in nodes)), default=None),
            bfloat16=all(node.bfloat16 for node in nodes),
            flops=sum(node.flops for node in nodes),
        )

    @property
    def on_each_node(self) -> int:
        return self.count // self.nodes

    def devices_for(self, weight_bytes: int, setting: int | str = "auto") -> int:
        """How many of a node's devices hold one copy of a frozen model."""
        most = self.on_each_node
        if isinstance(setting, int):
            if setting > most:
                raise InputError(f"precompute.devices_per_model is {setting}, of {most} on a node")
            return setting
        if not self.gpus:
            return 1
        if weight_bytes > most * self.memory:
            raise InputError(
                f"the frozen model takes {weight_bytes / GIB:,.0f} GiB, and a node's GPUs have "
                f"{most * self.memory / GIB:,.0f}. Give it `quantize: nf4`, or more GPUs a node."
            )
        return next((count for count in range(1, most) if self.holds(weight_bytes, count)), most)

    def holds(self, weight_bytes: int, count: int) -> bool:
        """Whether so many devices have room for a frozen model, and for running it."""
        fullest = weight_bytes / count * (1 + (count > 1) * FIRST_DEVICE_SPARES / count)
        return fullest <= _FOR_WEIGHTS * self.memory

    def require_dtype(self, dtype: str) -> None:
        if dtype == "bfloat16" and not self.bfloat16:
            raise InputError(
                "these GPUs are older than Ampere, and have no bfloat16. Set model.dtype: float32."
            )

    @property
    def threads(self) -> int:
        return max(1, (self.cpus or cpu_count()) // self.count)

    def __str__(self) -> str:
        noun = "GPU" if self.gpus else "CPU process"
        plural = "" if self.count == 1 else "s" if self.gpus else "es"
        return f"{self.count} {noun}{plural}" + (f" on {self.nodes} nodes" * (self.nodes > 1))


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_hardware(compute: Compute) -> Hardware:
    """The whole run's. Nodes that it has yet to meet are taken to be alike."""
    placement = find_placement(compute)
    if placement.gpus is None:
        node = local_hardware(compute.devices)
    elif indexes := _gpu_indexes(compute.devices, placement.gpus, "each node has"):
        node = Hardware(len(indexes), _ASSUMED_GPU_BYTES, tuple(map(str, indexes)))
        node = replace(node, flops=len(indexes) * _ASSUMED_GPU_FLOPS)
    else:
        node = replace(_on_cpu(compute.devices), host_memory=None)
    return Hardware.joined([node] * placement.nodes)


def local_hardware(wanted: int | list[int] | None) -> Hardware:
    import torch

    if not (indexes := _gpu_indexes(wanted, started_gpus(), "torch sees")):
        return _on_cpu(wanted)
    cards = [torch.cuda.get_device_properties(index) for index in indexes]
    uuids = tuple(f"{'MIG' if 'MIG' in card.name else 'GPU'}-{card.uuid}" for card in cards)
    return Hardware(
        len(cards),
        min(card.total_memory for card in cards),
        uuids,
        cpus=cpu_count(),
        host_memory=host_memory(),
        # From Ampere on. `is_bf16_supported` counts a slow emulation too.
        bfloat16=all(card.major >= 8 for card in cards),
        flops=sum(map(_flops, cards)),
    )


def _flops(card: Any) -> float:
    """About half of its peak: in float32 before Ampere, and in bfloat16 from then on."""
    each = 0.1e12 if card.major < 8 else 1.4e12 if card.major == 8 else 3.7e12
    return each * card.multi_processor_count


def started_gpus() -> int:
    """Start CUDA if there are GPUs, and count those that it can use."""
    import torch

    # A node names the GPUs of its workers and ranks so.
    is_given_some = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
    if not (torch.cuda.device_count() or is_given_some):
        return 0
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DriverError(f"CUDA does not start ({cause}). See `vlmflow doctor`.") from error
    return torch.cuda.device_count()  # the first count was NVML's, which may be higher under MIG


def host_memory(proc: Path = Path("/proc"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's, or less where a container or a scheduler limits this process's group."""
    limits = [psutil.virtual_memory().total]
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        for folder in (Path(own), *Path(own).parents) if name else ():
            with suppress(OSError, ValueError):  # it has no such file, or the file says `max`
                limits.append(int(Path(f"{groups}/{controller}/{folder}/{name}").read_text()))
    return min(limits)


def _on_cpu(wanted: int | list[int] | None) -> Hardware:
    count = wanted if isinstance(wanted, int) else 1
    return Hardware(
        count,
        host_memory() // count,
        cpus=cpu_count(),
        host_memory=host_memory(),
        flops=count * _CPU_FLOPS,
    )


def _gpu_indexes(wanted: int | list[int] | None, available: int, has: str) -> list[int]:
    if not available:
        if isinstance(wanted, list):
            raise InputError(f"compute.devices lists GPUs {wanted}, but {has} none")
        return []
    indexes = wanted if isinstance(wanted, list) else list(range(wanted or available))
    if max(indexes) >= available:
        raise InputError(f"compute.devices is {wanted}, but {has} {available} GPUs")
    return indexes


def resolve_dtype(setting: str, compute: Compute | None = None) -> str:
    """`auto` goes by the nodes that will do the work, and not a login node."""
    if setting != "auto":
        return setting
    hardware = find_hardware(compute) if compute else local_hardware(None)
    return "bfloat16" if hardware.gpus and hardware.bfloat16 else "float32"


def local_device(index: int | None = None) -> "torch.device":
    """The CPU, or the GPU that this process works on. That is `index` from now on."""
    import torch

    if not started_gpus():
        return torch.device("cpu")
    if index is not None:
        torch.cuda.set_device(index)
    kind = torch.accelerator.current_accelerator()
    assert kind
    return torch.device(kind.type, torch.cuda.current_device())


def local_devices(count: int) -> list["torch.device"]:
    """The first of those that this process sees. All of a CPU's are the same."""
    import torch

    first = local_device(0)
    return [first, *(torch.device(first.type, index) for index in range(1, count))]
