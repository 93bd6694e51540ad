"""The checks that each node makes of itself, before any rank starts."""

import os
import resource
import shutil
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from vlmcore.doctor.cards import Cards, check_bfloat16, check_cards, check_driver
from vlmcore.doctor.findings import Finding, attempt, failed, passed
from vlmcore.hardware import GIB, Hardware
from vlmcore.store.files import sync, temporary_beside
from vlmcore.store.leases import Lease

NODE_CHECKS = ("driver", "cards", "bfloat16", "shared memory", "open files", "disk", "locks")
_SHARED_BYTES = GIB  # what NCCL's guide asks of a container
_FILES_A_DEVICE = 512
_FREE_BYTES, _TEST_BYTES, _SLOW_BYTES_A_SECOND = GIB, 2**26, 5 * 10**7
_SHARE_THE_STORE = (
    "Put store.path on a file system whose locks reach every node. NFS must be mounted without "
    "nolock or local_lock, and Lustre with flock."
)


def check_node(hardware: Hardware, dtype: str, held: Path) -> Iterator[tuple[str, Finding]]:
    """`held` is a file in the store that the process which started this node has locked."""
    cards, driver = cache(partial(Cards.here, hardware)), "Try `nvidia-smi`, and then a reboot."
    checks: list[tuple[Callable[[], Finding], str]] = [
        (lambda: check_driver(cards()), driver),
        (lambda: check_cards(cards()), driver),
        (partial(check_bfloat16, hardware, dtype), driver),
        (partial(check_shared_memory, hardware), "Mount a tmpfs at /dev/shm."),
        (partial(check_open_files, hardware), "Raise the limit with `ulimit -n`."),
        (partial(check_disk, held.parent), "Set store.path to a folder that all nodes can write."),
        (partial(check_locks, held), _SHARE_THE_STORE),
    ]
    return ((name, attempt(*check)) for name, check in zip(NODE_CHECKS, checks, strict=True))


def check_shared_memory(hardware: Hardware, folder: Path = Path("/dev/shm")) -> Finding:
    free = shutil.disk_usage(folder).free
    detail = f"{free / GIB:.2f} GiB free in {folder}"
    if free >= _SHARED_BYTES:
        return passed(detail)
    remedy = "Give Docker `--shm-size=16g` or `--ipc=host`, and a pod an emptyDir in memory there."
    if len(hardware.gpus) > 1:
        return failed(f"{detail}, and NCCL needs 1 GiB", remedy)
    return Finding("warning", f"{detail}, which is too little for several GPUs", remedy)


def check_open_files(hardware: Hardware) -> Finding:
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _FILES_A_DEVICE * hardware.count
    if limit >= needed:
        return passed(f"up to {limit:,}")
    return failed(
        f"up to {limit:,}, and {hardware} may open {needed:,} each",
        "Raise the hard limit: `ulimit -Hn`, Docker's `--ulimit nofile=65536`, or LimitNOFILE "
        "in slurmd's unit.",
    )


def check_disk(folder: Path) -> Finding:
    if (free := shutil.disk_usage(folder).free) < _FREE_BYTES:
        remedy = "Run `vlmflow store gc`, or set store.path to a larger disk."
        return failed(f"the store has {free / GIB:.2f} GiB free", remedy)
    path, content = temporary_beside(folder / "test"), os.urandom(_TEST_BYTES)
    try:
        started = time.perf_counter()
        path.write_bytes(content)
        sync(path)
        rate = len(content) / (time.perf_counter() - started)
        if path.read_bytes() != content:
            return failed("a file came back changed", "Set store.path to another disk.")
    finally:
        path.unlink(missing_ok=True)
    detail = f"the store has {free / GIB:,.0f} GiB free, and takes {rate / 1e6:,.0f} MB/s"
    if rate < _SLOW_BYTES_A_SECOND:
        remedy = "Checkpoints will be slow. Raise train.save_every, or move store.path."
        return Finding("warning", detail, remedy)
    return passed(detail)


def check_locks(held: Path) -> Finding:
    with Lease(held) as lease:
        if not lease.is_taken() or lease.try_acquire():
            return failed("a lock on the store does not hold on this node", _SHARE_THE_STORE)
    return passed("a lock on the store holds on every node")
