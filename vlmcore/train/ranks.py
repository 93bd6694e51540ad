"""The process group of a step's ranks. Without one, this process is the only rank."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

# Ranks wait for the slowest to read or write its part of a checkpoint, which can be very large.
TIMEOUT = timedelta(hours=2)


def join(device: torch.device, timeout: timedelta = TIMEOUT, **rendezvous: Any) -> None:
    # DeepSpeed and FSDP make groups of their own, which would get torch's ten minutes.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **rendezvous)


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def from_each(value: Any) -> list[Any]:
    """Every rank's value, once all have come this far."""
    values = [value] * rank_count()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def even_span(numbers: int, rank: int, ranks: int) -> slice:
    """As `torch.chunk` divides, and so FSDP and ZeRO-3. The last ranks may get fewer, or none."""
    each = -(-numbers // ranks)
    return slice(min(numbers, rank * each), min(numbers, (rank + 1) * each))
