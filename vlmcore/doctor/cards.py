"""A node's driver and cards, as NVIDIA's library and torch each see them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import pynvml
import torch

from vlmcore.doctor.findings import Finding, failed, passed
from vlmcore.hardware import GIB, Hardware

_BUSY_SHARE = 0.1  # of a card's memory


@dataclass(frozen=True)
class InstalledCard:
    """One GPU of this node."""

    name: str
    capability: tuple[int, int]
    memory: int
    used: int  # by other processes


@dataclass(frozen=True)
class Cards:
    """This node's GPUs and driver."""

    seen: list[InstalledCard] = field(default_factory=list)  # those that the run would use
    installed: int = 0
    driver: str | None = None
    driver_cuda: int = 0  # the newest major version that it runs
    torch_cuda: str | None = None
    built_for: list[str] = field(default_factory=list)  # as in sm_90
    is_hidden: bool = False

    @classmethod
    def here(cls, hardware: Hardware) -> Self:
        facts, used = {}, {}
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            facts["driver"] = pynvml.nvmlSystemGetDriverVersion()
            facts["driver_cuda"] = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
            facts["installed"] = pynvml.nvmlDeviceGetCount()
            for uuid in hardware.gpus:
                handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                used[uuid.partition("-")[2]] = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        every = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        seen = [
            InstalledCard(
                own.name, (own.major, own.minor), own.total_memory, used.get(str(own.uuid), 0)
            )
            for own in (every if hardware.gpus else ())
            if any(uuid.endswith(str(own.uuid)) for uuid in hardware.gpus)
        ]
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        built = {"torch_cuda": torch.version.cuda, "built_for": torch.cuda.get_arch_list()}
        return cls(seen, **facts, **built, is_hidden=is_hidden)  # type: ignore[arg-type]


def check_driver(cards: Cards) -> Finding:
    software = f"torch {torch.__version__} for CUDA {cards.torch_cuda}"
    if cards.seen:
        return passed(f"{cards.driver}, with {software}")
    if cards.is_hidden or not cards.installed:
        why = "CUDA_VISIBLE_DEVICES hides all GPUs" if cards.is_hidden else "no driver shows a GPU"
        remedy = "If there should be one, try `nvidia-smi`. Docker needs `--gpus all`."
        return Finding("warning", f"{why}, so runs use the CPU", remedy)
    unseen = f"torch sees none of {cards.installed} GPUs"
    if not cards.torch_cuda:
        return failed(f"{unseen}: it was built for CPUs", "Install a CUDA build of torch.")
    if int(cards.torch_cuda.split(".")[0]) > cards.driver_cuda:
        return failed(
            f"{unseen}: driver {cards.driver} is too old for {software}",
            f"Upgrade the driver, or install a build of torch for CUDA {cards.driver_cuda}.",
        )
    return failed(
        f"{unseen}, with driver {cards.driver}",
        "Check CUDA_VISIBLE_DEVICES. A node with NVSwitch needs nvidia-fabricmanager running.",
    )


def check_cards(cards: Cards) -> Finding:
    if not cards.seen:
        return passed("none")
    for number, card in enumerate(cards.seen):
        if cards.built_for and not any(_runs_on(card, target) for target in cards.built_for):
            return failed(
                "this torch has no kernels for the {} (sm_{}{})".format(
                    card.name, *card.capability
                ),
                "Install one that has: for a V100 that of CUDA 12.6, and for a B200 a later one.",
            )
        if card.used > _BUSY_SHARE * card.memory:
            return failed(
                f"other processes hold {card.used / GIB:.1f} GiB of GPU {number}",
                "Find them with `nvidia-smi`, or list the free GPUs in compute.devices.",
            )
    kinds = sorted({f"{card.name} ({card.memory / GIB:.0f} GiB)" for card in cards.seen})
    if len(kinds) > 1:
        remedy = "Each step waits for the slowest. List one kind in compute.devices."
        return Finding("warning", f"they differ: {', '.join(kinds)}", remedy)
    return passed(f"{len(cards.seen)} of {kinds[0]}")


def _runs_on(card: InstalledCard, target: str) -> bool:
    """A binary runs on later cards of its generation, and PTX on all later ones."""
    if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", target)):
        return True  # another maker's
    built = int(found[2]), int(found[3])
    return built <= card.capability and (found[1] == "compute" or built[0] == card.capability[0])


def check_bfloat16(hardware: Hardware, dtype: str) -> Finding:
    if not hardware.gpus:
        return passed(f"not needed on a CPU, where runs use {dtype}")
    if hardware.bfloat16:
        return passed("the cards have it")
    if dtype == "bfloat16":
        return failed("cards before Ampere have none", "Set model.dtype: float32.")
    remedy = "Weights take twice the memory. LoRA, or model.quantize: nf4, makes up for that."
    return Finding("warning", "cards before Ampere have none, so runs use float32", remedy)
