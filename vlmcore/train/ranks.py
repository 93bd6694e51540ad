"""The process group of a step's ranks. Without one, this process is the only rank."""

import pickle
from dataclasses import is_dataclass
from datetime import timedelta
from io import BytesIO
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from vlmcore.hardware import local_device

# Ranks wait for the slowest to read or write its part of a checkpoint, which can be very large.
TIMEOUT = timedelta(hours=2)
_PARTS_OF_ARRAYS = {
    *("collections.OrderedDict", "torch._utils._rebuild_tensor_v2", "numpy.dtype", "numpy.ndarray"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
}


def join(device: torch.device, timeout: timedelta = TIMEOUT, **rendezvous: Any) -> None:
    # DeepSpeed and FSDP make groups of their own, which would get torch's ten minutes.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    dist.init_process_group(dist.get_default_backend_for_device(device), **rendezvous)


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def from_each(value: Any) -> list[Any]:
    """Every rank's value, once all have come this far. It may hold arrays and our dataclasses."""
    if not dist.is_initialized():
        return [value]
    device = local_device()

    def gathered(own: torch.Tensor) -> list[torch.Tensor]:
        found = [torch.empty_like(own, device=device) for _ in range(rank_count())]
        dist.all_gather(found, own.to(device))
        return [each.cpu() for each in found]

    data = bytearray(pickle.dumps(value, protocol=4))
    sizes = [int(size) for size in gathered(torch.tensor([len(data)], device="cpu"))]
    padded = torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8)
    return [_DataUnpickler(BytesIO(each.numpy().tobytes())).load() for each in gathered(padded)]


class _DataUnpickler(pickle.Unpickler):
    """torch's ports have no password, so what arrives there must not be able to run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(BytesIO(data), weights_only=True)
        if f"{module}.{name}" in _PARTS_OF_ARRAYS:
            return super().find_class(module, name)
        if module.startswith("vlmcore."):
            found = super().find_class(module, name)
            if is_dataclass(found) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"a rank sent {module}.{name}, which is not data")


def even_span(numbers: int, rank: int, ranks: int) -> slice:
    """As `torch.chunk` divides, and so FSDP and ZeRO-3. The last ranks may get fewer, or none."""
    each = -(-numbers // ranks)
    return slice(min(numbers, rank * each), min(numbers, (rank + 1) * each))
