"""Holding a step's devices and starting its nodes, whichever way the run comes by them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vlmcore.config.placement import find_placement, slurm_job
from vlmcore.store.leases import Lease
from vlmcore.store.rungs import Rung
from vlmcore.store.runs import StepRecord
from vlmflow.tasks.compute.workload import Workload, WorkloadSpec
from vlmflow.tasks.launchers.launcher import (
    CopiesLauncher,
    Launcher,
    LocalLauncher,
    SrunLauncher,
    ThreadLauncher,
)
from vlmflow.tasks.launchers.sbatch import SbatchLauncher, running_workload
from vlmflow.tasks.runs.run import Run

# Not under VLMFLOW_HOME or TMPDIR: every user and job on the host must see the same locks.
LOCKS = Path("/tmp/vlmflow-devices")
_LAUNCHERS: dict[str, Callable[[Run, Workload], Launcher]] = {
    "local": LocalLauncher,
    "jobs": SbatchLauncher,
    "allocation": SrunLauncher,
    "copies": CopiesLauncher,
}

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
    """Runs on one host, or in one allocation, take turns."""
    kind = find_placement(run.recipe.config.compute).kind
    with ExitStack() as held:
        if kind == "allocation":
            lease = run.store.lease(f"allocation/{slurm_job()}")
            held.enter_context(holding(lease, run, step, "another run in this allocation"))
        # One order for all runs, so that none deadlock.
        for gpu in sorted(run.hardware.gpus) if kind == "local" else ():
            with suppress(FileExistsError):
                LOCKS.mkdir()
                LOCKS.chmod(0o1777)
            held.enter_context(holding(Lease(LOCKS / gpu), run, step, gpu))
        yield


@contextmanager
def launched(
    run: Run,
    step: StepRecord,
    shards: Sequence[str] = (),
    model: Path | None = None,
    on_devices: bool = True,
    weight_bytes: int = 0,
    checkup: bool = False,
    rung: Rung | None = None,
) -> Iterator[Launcher]:
    """Start nodes that compute `shards` or train `model`, or attach to a job that does so."""
    placement = find_placement(run.recipe.config.compute)
    run.save()
    with run.lock:
        record = run.record.model_copy(deep=True)
    is_own = run.in_process or not on_devices
    spec = WorkloadSpec(
        record=record,
        step=step.name,
        placement="own" if is_own else placement.kind,
        shards=list(shards),
        weight_bytes=weight_bytes,
        model=model,
        rung=rung,
        checkup=checkup,
        hardware=run.hardware if placement.kind == "local" else None,
        address=placement.address,
    )
    workload = running_workload(run.folder, spec) or Workload.create(run.folder, spec)
    for earlier in Workload.all(run.folder):
        if earlier.step == step.name and earlier.folder != workload.folder:
            earlier.remove()
    launcher = (
        ThreadLauncher(run, workload, on_devices)
        if is_own
        else _LAUNCHERS[placement.kind](run, workload)
    )
    with ExitStack() as stack:
        for last in (workload.remove, launcher.close, workload.owner.release):  # in reverse
            stack.callback(last)
        if not is_own:
            stack.enter_context(run.watchdog.asking(launcher.stacks))
        if not isinstance(launcher, SbatchLauncher):
            workload.owner.acquire()
        launcher.begin()
        yield launcher
        step.state = "running"  # and no longer `waiting`, whatever a job was last seen as
