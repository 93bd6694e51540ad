"""A step on one node: the command that `srun`, a launcher's copy or the run itself starts.

    python -m vlmflow.tasks.compute.node ATTEMPT [INDEX COUNT]

It runs ranks, or workers on its devices, until the work is done or stopped. It needs nothing
but the store, and exits with 0 unless it is killed.
"""

import logging
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from vlmcore.config.compute import Compute
from vlmcore.errors import InputError, RunError, describe
from vlmcore.hardware import Hardware, local_hardware
from vlmcore.store.files import refresh_listing
from vlmflow.tasks.compute import rank, ranks, worker
from vlmflow.tasks.compute.checkup import check_this_node
from vlmflow.tasks.compute.preemption import WARNINGS, pending_warning
from vlmflow.tasks.compute.ranks import device_environment
from vlmflow.tasks.compute.workload import JOIN_SECONDS, POLL_SECONDS, Attempt, Workload
from vlmflow.tasks.services.deadline import Deadline
from vlmflow.tasks.services.processes import Child, Fork, Process, set_up_process
from vlmflow.tasks.services.stacks import child_stacks

_SAVING_SECONDS = 300  # a scheduler's SIGKILL usually comes sooner

log = logging.getLogger("vlmflow.node")


class _Leave(Exception):
    """There is nothing more for this node to do."""


class Node:
    """One machine's part in an attempt: it starts its ranks or workers, and watches them."""

    def __init__(
        self, workload: Workload, attempt: Attempt, index: int, count: int, forks: bool = False
    ) -> None:
        """`forks` is for the fork server."""
        self._forks = forks
        self._workload, self._attempt, self._index, self._count = workload, attempt, index, count
        self._said = attempt.node(index)
        self._name: str | None = None
        if not workload.spec.hardware:
            self._name = os.environ.get("SLURMD_NODENAME") or f"{socket.gethostname()}-{index}"
        self._children = ExitStack()
        self._ranks: ranks.Torchrun | ranks.ForkedRanks | None = None
        self._saving: Deadline | None = None
        self._has_shown_stacks = False

    def serve(self) -> None:
        try:
            with self._children:
                hardware = self._introduce()
                self._train(hardware) if self._workload.spec.model else self._precompute(hardware)
        except _Leave:
            pass
        except Exception as error:
            log.exception("this node failed")
            where = f"on node {self._name}, " if self._name else ""
            kind = "bad input" if isinstance(error, InputError) else "error"
            self._attempt.report(where + describe(error), kind)  # type: ignore[arg-type]

    def _introduce(self) -> Hardware:
        record = self._workload.spec.record
        compute = Compute.model_validate(record.config["compute"])
        hardware = Hardware(1, 0)
        try:
            hardware = self._workload.spec.hardware or local_hardware(compute.devices)
        finally:
            if self._workload.spec.checkup:  # which says why, if CUDA did not start
                self._check(hardware)
        if not self._workload.owner.is_taken():
            raise InputError("store.path must be on a file system whose locks reach every node")
        for path in map(Path, (record.source["folder"], *record.source["overlays"])):
            refresh_listing(path)
            if not path.exists():
                raise InputError(
                    f"{path} cannot be seen. The model (for a hub model, HF_HOME) must be on a "
                    "file system that all nodes share."
                )
        if compute.slurm and compute.slurm.gpus_per_node and not hardware.gpus:
            raise InputError("torch sees none of the job's GPUs")
        hardware.require_dtype(record.config["model"]["dtype"])
        host = socket.gethostname()
        self._said.append({"name": self._name, "host": host, "hardware": asdict(hardware)})
        return hardware

    def _check(self, hardware: Hardware) -> None:
        name = self._name or socket.gethostname()
        check = partial(check_this_node, self._workload, self._attempt, hardware, name)
        if not self._forks:
            check()
            return
        with Fork("vlmflow-check", check, self._workload.log("job"), {}) as fork:  # it starts CUDA
            fork.wait()

    def _train(self, hardware: Hardware) -> None:
        listener = None
        if self._index == 0:
            assert self._workload.spec.model
            # A job outlives its run, and another run must not train the same model meanwhile.
            lease = self._workload.store.lease(f"ranks/{self._workload.spec.model.name}")
            self._wait_for(self._children.enter_context(lease).try_acquire)
            self._wait_for(lambda: all(map(self._attempt.facts, range(self._count))), JOIN_SECONDS)
            hosts = [self._attempt.facts(index)["host"] for index in range(self._count)]
            first = hosts[0] if len(set(hosts)) > 1 else ranks.LOOPBACK
            address = self._workload.spec.address or first
            listener = self._children.enter_context(ranks.listen(address))
            port, where = listener.getsockname()[1], str(self._workload.log(self._name))
            self._said.append({"address": address, "port": port, "log": where})
        self._wait_for(lambda: "port" in self._attempt.facts(0))
        facts, path = self._attempt.facts(0), self._workload.log(self._name)
        if self._forks and listener:
            main = partial(rank.main, str(self._attempt.folder), "1")
            self._ranks = ranks.ForkedRanks(main, hardware, listener, path)
        else:
            meeting = ranks.Rendezvous(facts["address"], facts["port"], self._count, self._index)
            self._ranks = ranks.Torchrun(self._attempt, hardware, meeting, listener, path)
        self._children.push(started := self._ranks)
        self._wait_for(lambda: started.status is not None)
        if started.status:
            self._attempt.report(ranks.RANK_LOST)

    def _precompute(self, hardware: Hardware) -> None:
        """A worker ends once no shard is left. One that ends otherwise is replaced."""
        setting = self._workload.spec.record.config["precompute"].get("devices_per_model", "auto")
        fewest = hardware.devices_for(self._workload.spec.weight_bytes, setting)
        count = hardware.count // fewest
        each = hardware.count // count if setting == "auto" else fewest  # so that none is idle
        begin = partial(self._start_worker, hardware, each)
        workers = {number: begin(number) for number in range(count)}
        failed_starts = 0
        while workers:
            self._wait_for(lambda: any(own.status is not None for _, own in workers.values()))
            for number, (identity, own) in list(workers.items()):
                if (status := own.status) == 0:
                    del workers[number]
                elif status:
                    cause = f"its worker died with status {status}. See {own.log}"
                    failed_starts = 0 if self._note_death(identity, cause) else failed_starts + 1
                    # A model that does not load would otherwise be tried for every shard.
                    if failed_starts > self._workload.retries:
                        raise RunError(f"the model did not load. See {own.log}")
                    workers[number] = begin(number)

    def _start_worker(self, hardware: Hardware, devices: int, number: int) -> tuple[str, Process]:
        identity, path = secrets.token_hex(4), self._workload.log(self._name, number)
        arguments = [str(self._attempt.folder), identity, self._name or "", str(devices)]
        environment = device_environment(hardware, slice(number * devices, (number + 1) * devices))
        started: Process
        if self._forks:
            started = Fork("vlmflow-worker", partial(worker.main, *arguments), path, environment)
        else:
            started = Child(worker.__name__, arguments, path, environment)
        return identity, self._children.enter_context(started)

    def _note_death(self, identity: str, cause: str) -> bool:
        """Count it against the shard that it held. Returns whether it had loaded its model."""
        had_loaded = False
        for claim in self._workload.claims():
            if own := [entry for entry in claim.journal.read() if entry.get("worker") == identity]:
                had_loaded |= any("rows" in entry for entry in own)
                with claim.lease:
                    if claim.lease.try_acquire() and claim.journal.read()[-1] == own[-1]:
                        claim.fail(cause)
        return had_loaded

    def _wait_for(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = Deadline(seconds)
        while not condition():
            if self._attempt.is_stopped() or not self._workload.owner.is_taken():
                raise _Leave
            if deadline.passed:
                raise RunError(f"not all {self._count} nodes came. They must share store.path.")
            if not self._has_shown_stacks and self._workload.is_requested("stacks"):
                self._has_shown_stacks = True
                self._said.append({"stacks": child_stacks(self._workload.log().parent)})
            self._save_if_asked()
            time.sleep(POLL_SECONDS)

    def _save_if_asked(self) -> None:
        if not self._saving:
            if warning := pending_warning():
                log.warning(
                    "%s", cause := f"node {self._name or socket.gethostname()} got {warning}"
                )
                self._attempt.report(cause, "warning")
            elif not self._workload.is_requested("save"):
                return
            self._saving = Deadline(_SAVING_SECONDS)
        if self._ranks and not self._saving.passed:
            self._ranks.pause()
            return
        if self._workload.spec.model:  # the other nodes would wait for this one
            self._attempt.report("it was interrupted", "stopped")
        raise _Leave


def start_node(workload: Workload, attempt: Attempt, index: int, count: int) -> Child:
    """On this machine. Elsewhere `srun` does it."""
    return Child(__name__, [attempt.folder, index, count], workload.log("job", index or None))


def begin_node() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)  # also for every process under this one
    set_up_process()


def main(attempt: str, index: str | None = None, count: str | None = None) -> None:
    begin_node()
    index, count = index or os.environ["SLURM_PROCID"], count or os.environ["SLURM_STEP_NUM_TASKS"]
    joined = Attempt(Path(attempt))
    Node(Workload.of(joined), joined, int(index), int(count)).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
