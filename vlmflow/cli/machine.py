"""`plan --gpu`: what a run would need of a machine that is not this one."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from rich import filesize

from vlmcore.config.cards import Card, find_card
from vlmcore.config.run import Config
from vlmcore.errors import InputError
from vlmcore.hardware import GIB, Hardware
from vlmflow.cli.reports import Report
from vlmflow.cli.terminal import show_line

if TYPE_CHECKING:
    from vlmcore.steps.recipe import Recipe

_GPUS_A_NODE, _CPUS_A_GPU = 8, 8


@dataclass(frozen=True)
class Machine:
    """Some cards of one kind, in nodes."""

    card: Card
    hardware: Hardware

    @classmethod
    def named(cls, config: Config, gpu: str, count: int | None, host_gib: float | None) -> Self:
        """What the flags leave open comes from the config's `compute`."""
        card, compute = find_card(gpu), config.compute
        each = len(compute.devices) if isinstance(compute.devices, list) else compute.devices
        each = each or (compute.slurm.gpus_per_node if compute.slurm else None)
        count = count or (each or 1) * (compute.nodes or 1)
        if compute.nodes and not each and count % compute.nodes == 0:
            each = count // compute.nodes
        nodes = math.ceil(count / (each or _GPUS_A_NODE))
        if count % nodes:
            raise InputError(
                f"--count: {count} GPUs do not fill {nodes} nodes alike. Set compute.devices."
            )
        host = int(host_gib * GIB) if host_gib else None
        own = (card.name,) * count, nodes, _CPUS_A_GPU * count, host, card.bfloat16
        return cls(card, Hardware(count, card.memory, *own))

    def config_for(self, config: Config) -> Config:
        """With nothing left that this machine would decide."""
        dtype = config.model.dtype
        if dtype == "auto":
            dtype = "bfloat16" if self.card.bfloat16 else "float32"
        self.hardware.require_dtype(dtype)
        own = config.model_copy(deep=True)
        own.model.dtype = dtype
        own.compute.devices = own.compute.nodes = own.compute.slurm = None
        return own

    def report(self, recipe: "Recipe[Any]", steps: list[Report]) -> Report:
        """The most that any step needs."""
        from vlmcore.models.sizes import download_bytes, weight_bytes

        trained = [step for step in steps if "memory_bytes" in step]
        sources = {own.folder: own for own in (recipe.source, *recipe.pins.models.values())}
        models = sum(map(download_bytes, sources.values()))
        largest = max(trained, key=lambda step: step["memory_bytes"], default={})
        hardware, each = self.hardware, range(1, self.hardware.on_each_node + 1)
        sizes = (
            weight_bytes(own.model_dump_json(), recipe.dtype) for own in recipe.language_models
        )
        frozen = max(sizes, default=0)
        devices = next((count for count in each if hardware.holds(frozen, count)), None)
        fits = all(step["memory_fits"] and step["host_fits"] for step in trained)
        return {
            "gpu": self.card.name,
            "count": self.hardware.count,
            "nodes": self.hardware.nodes,
            "strategy": largest.get("compute", {}).get("strategy"),
            "memory_bytes": largest.get("memory_bytes"),
            "card_bytes": self.card.memory,
            "host_memory_bytes": max((step["host_memory_bytes"] for step in trained), default=None),
            "disk_bytes": models + sum(step["disk_bytes"] for step in steps),
            "frozen_bytes": frozen,
            "devices_per_model": devices,
            "fits": fits and devices is not None,
        }


def show_machine(machine: Report) -> None:
    needs = []
    if machine["strategy"]:
        needs += [
            machine["strategy"],
            f"{machine['memory_bytes'] / GIB:.1f} of {machine['card_bytes'] / GIB:.1f} GiB a GPU",
            f"{machine['host_memory_bytes'] / GIB:,.0f} GiB of host memory a node",
        ]
    if (devices := machine["devices_per_model"]) != 1 or not needs:
        where = f"on {devices} of them" if devices else "that no node's GPUs hold"
        needs.append(f"a frozen model of {machine['frozen_bytes'] / GIB:,.0f} GiB {where}")
    show_line(
        f"{machine['count']} {machine['gpu']}: {', '.join(needs)}, and "
        f"{filesize.decimal(machine['disk_bytes'])} of disk, with the model. "
        + ("It fits." if machine["fits"] else "It does not fit."),
        "bold" if machine["fits"] else "red",
    )
