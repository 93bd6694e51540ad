"""The devices that a run will use."""

import os
from dataclasses import dataclass

import psutil
import torch

from vlmcore.config.compute import Compute
from vlmcore.errors import InputError


@dataclass(frozen=True)
class Hardware:
    """`count` processes: one on each of `gpus`, or on the CPU where there are none."""

    count: int
    memory: int  # bytes for each process
    gpus: tuple[str, ...] = ()  # UUIDs, which mean the same in every process

    @property
    def threads(self) -> int:
        return max(1, cpu_count() // self.count)

    def __str__(self) -> str:
        noun = "GPU" if self.gpus else "CPU process"
        plural = "" if self.count == 1 else "s" if self.gpus else "es"
        return f"{self.count} {noun}{plural}"


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_hardware(compute: Compute) -> Hardware:
    available, wanted = torch.cuda.device_count(), compute.devices
    if not available:
        if isinstance(wanted, list):
            raise InputError(f"compute.devices lists GPUs {wanted}, but torch sees none")
        return Hardware(wanted or 1, psutil.virtual_memory().total // (wanted or 1))
    indexes = wanted if isinstance(wanted, list) else list(range(wanted or available))
    if max(indexes) >= available:
        raise InputError(f"compute.devices is {wanted}, but torch sees {available} GPUs")
    cards = [torch.cuda.get_device_properties(index) for index in indexes]
    uuids = tuple(f"{'MIG' if 'MIG' in card.name else 'GPU'}-{card.uuid}" for card in cards)
    return Hardware(len(cards), min(card.total_memory for card in cards), uuids)


def resolve_dtype(setting: str) -> str:
    if setting != "auto":
        return setting
    return "bfloat16" if torch.cuda.device_count() else "float32"


def local_device(index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
