"""Timing, and what the cases share."""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.config.train import Train
from vlmcore.hardware import find_hardware, local_device
from vlmcore.models.base import Model
from vlmcore.train.engine import Engine
from vlmcore.train.memory import Footprint, choose_for_training

_REPEATS = 3


@dataclass(frozen=True)
class Work:
    rows: int
    run: Callable[[], object]


Case = Callable[[torch.device], Iterator[Work]]
"""Yields the plain work, and then the tuned."""


def compare(case: Case) -> dict[str, Any]:
    device = local_device()
    torch.manual_seed(0)
    (plain, plain_peak), (tuned, tuned_peak) = (_measure(work, device) for work in case(device))
    result = {"device": "cpu", "plain": plain, "tuned": tuned, "ratio": tuned / plain}
    if device.type == "cuda":
        result["device"] = torch.cuda.get_device_name(device)
        print(f"peak GiB: plain {plain_peak:.1f}, tuned {tuned_peak:.1f}", file=sys.stderr)
    return result


def _measure(work: Work, device: torch.device) -> tuple[float, float]:
    """Rows a second, as the median of a few runs after a warm-up, and the GPU's peak GiB."""
    gc.collect()
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(1 + _REPEATS):
        started = time.perf_counter()
        work.run()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0
    return work.rows / statistics.median(seconds[1:]), peak


def random_network(auto_class: Any, config: Any, device: torch.device) -> Any:
    """A stock model with sdpa: bfloat16 on a GPU, and float32 on a CPU."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return auto_class.from_config(config, dtype=dtype, attn_implementation="sdpa")


class GradientsOnly(Engine):
    """Stops before the optimizer, as the plain loops do: its state would not fit one GPU."""

    def __init__(self, model: Model, device: torch.device, longest: int, dropout: bool) -> None:
        dtype = "bfloat16" if device.type == "cuda" else "float32"
        wanted = Compute(devices=1, offload=True)  # so that the estimate leaves that state out
        footprint, hardware = Footprint.of(model, dtype), find_hardware(wanted)
        choice = choose_for_training(footprint, wanted, hardware, longest, images=False)
        super().__init__(model.to(device), Train(), choice.compute, device)
        self._wrapped = model
        if choice.compute.activation_checkpointing:
            model.checkpoint_activations()
        model.start_training(dropout)
        print(f"tuned: {choice.why}; {choice.compute!r}", file=sys.stderr)

    def begin_step(self, packs: int, rate_factor: float = 0) -> None:
        self._packs_left = packs
        self.model.zero_grad()

    def _backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def _get(self, name: str, kind: str) -> Tensor:
        raise TypeError("a benchmark keeps no state")

    def _set(self, name: str, kind: str, tensor: Tensor) -> None:
        raise TypeError("a benchmark keeps no state")
