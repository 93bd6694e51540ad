"""Holding a run's GPUs, so that runs on one host take turns."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tasks.run import Run
from vlmcore.hardware import Hardware
from vlmcore.store.leases import Lease
from vlmcore.store.runs import StepRecord

# Not under VLMFLOW_HOME or TMPDIR: every user and job on the host must see the same locks.
LOCKS = Path("/tmp/vlmflow-devices")

log = logging.getLogger(__name__)


@contextmanager
def holding(lease: Lease, run: Run, step: StepRecord, what: str) -> Iterator[None]:
    """The step is `waiting` while another run holds the lease."""

    def wait() -> None:
        log.info("%s is waiting for %s", step.name, what)
        step.state = "waiting"
        run.save()

    with lease.acquire(wait):
        if step.state == "waiting":
            step.state = "running"
            run.save()
        yield


@contextmanager
def holding_devices(run: Run, step: StepRecord) -> Iterator[None]:
    with ExitStack() as held:
        for gpu in sorted(run.hardware.gpus):  # one order for all runs, so none deadlock
            with suppress(FileExistsError):
                LOCKS.mkdir()
                LOCKS.chmod(0o1777)
            held.enter_context(holding(Lease(LOCKS / gpu), run, step, gpu))
        yield


def device_environment(hardware: Hardware, only: int | None = None) -> dict[str, str]:
    """What a child needs to use all the run's devices, or only one of them."""
    gpus = hardware.gpus if only is None else hardware.gpus[only : only + 1]
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(hardware.threads)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if gpus:  # packs differ in size, which would fragment fixed segments
        return environment | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    return environment | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
