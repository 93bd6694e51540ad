"""The ways to start a work's nodes that end with the run: all but a job of its own."""

import subprocess
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from threading import Thread

from vlmcore.config.placement import slurm_job
from vlmcore.errors import InputError, RunError
from vlmcore.hardware import local_device
from vlmflow.tasks.compute import rank, slurm
from vlmflow.tasks.compute.copies import Copies
from vlmflow.tasks.compute.node import start_node
from vlmflow.tasks.compute.processes import Child, Process
from vlmflow.tasks.compute.ranks import RANK_LOST
from vlmflow.tasks.compute.stacks import child_stacks
from vlmflow.tasks.compute.work import POLL_SECONDS, Start, Work
from vlmflow.tasks.compute.worker import Worker
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.services.deadline import Deadline

_LEAVING_SECONDS = 10
_STACKS_SECONDS = 120


class Launch(ABC):
    """A work's nodes, from their start until `close`."""

    def __init__(self, run: Run, work: Work) -> None:
        self.run, self.work, self.step = run, work, run.record.step(work.step)
        self.start: Start | None = None  # the latest

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def has_ended(self) -> bool:
        """Waits a moment. It starts the nodes again where some were lost."""

    @abstractmethod
    def close(self) -> None:
        """End whatever is left, so that the devices are free."""

    def cause(self) -> str | None:
        """Why the nodes stopped early, if any of them said."""
        found = self.start and self.start.cause("error", "bad input", "stopped")
        if found and found["kind"] == "bad input":
            raise InputError(found["cause"])
        if not found:
            self.run.save()  # a disk that kept them from saying now fails here
        return found["cause"] if found else None

    def stacks(self, logs: Path) -> str:
        if not (start := self.start):
            return ""
        self.work.request("stacks")
        nodes, deadline = range(len(list(start.folder.glob("node-*")))), Deadline(_STACKS_SECONDS)
        while not (all("stacks" in start.facts(n) for n in nodes) or deadline.passed):
            time.sleep(POLL_SECONDS)
        return "".join(
            f"Node {facts.get('name')}\n\n{facts.get('stacks', 'It did not answer.')}\n"
            for facts in map(start.facts, nodes)
        )

    def training_log(self) -> str | None:
        """The first node's, once its ranks have been started."""
        return self.start.facts(0).get("log") if self.start else None

    def show_job(self, job: str, state: str) -> None:
        log = self.training_log() or str(self.work.log("job"))
        if self.step.job != (shown := {"id": job, "state": state, "log": log}):
            self.step.job = shown
            self.run.save()

    def give_way_if_warned(self, lost_a_node: bool = False) -> None:
        """For a run that is itself on the nodes that are being taken away.

        Once a node is lost, `srun` ends the others with SIGTERM, which is then no such warning.
        """
        warning = self.start and self.start.cause("warning")
        if not warning or self.work.is_done():
            return
        if is_time_limit := "SIGUSR2" in warning["cause"]:
            self.run.preemption.received.set()
        if is_time_limit or not lost_a_node:
            raise RunError(f"{warning['cause']}. The same command continues from what is stored.")


class InProcess(Launch):
    """A thread of the run's own process, for a step that needs no device."""

    def __init__(self, run: Run, work: Work, on_devices: bool) -> None:
        super().__init__(run, work)
        import torch

        self._device = local_device() if on_devices else torch.device("cpu")
        self._thread = Thread(target=self._carry_out, name=work.step, daemon=True)
        self._error: Exception | None = None

    def begin(self) -> None:
        self.start = self.work.new_start()
        self._thread.start()

    def has_ended(self) -> bool:
        self._thread.join(POLL_SECONDS)
        if self._error:
            raise self._error
        return not self._thread.is_alive()

    def close(self) -> None:
        if self._thread.is_alive():
            self._thread.join(_LEAVING_SECONDS)

    def _carry_out(self) -> None:
        assert self.start
        try:
            if self.work.spec.model:
                rank.train(self.work, self.start, self.run.recipe, self.run.hardware, self._device)
            else:
                Worker(self.work, self.run.recipe, [self._device], "own").compute_all()
        except Exception as error:
            self._error = error


class Local(Launch):
    _node: Process | None = None

    def begin(self) -> None:
        self.start = self.work.new_start()
        if self.run.standby:
            self._node = self.run.standby.send(self.start)
        else:
            self._node = start_node(self.work, self.start, 0, 1)

    def has_ended(self) -> bool:
        assert self._node
        if ended := self._node.has_ended(POLL_SECONDS) or self._stands_by():
            self.give_way_if_warned()
        return ended

    def close(self) -> None:
        if self._node and not self._stands_by():
            self._node.kill()

    def _stands_by(self) -> bool:
        return self.start is not None and "status" in self.start.facts(0)

    def stacks(self, logs: Path) -> str:
        return child_stacks(logs)


class Allocation(Launch):
    """It goes on with the nodes that are left, since a job cannot be given new ones."""

    _srun: subprocess.Popen[bytes] | None = None

    def begin(self) -> None:
        self.start, together = self.work.new_start(), bool(self.work.spec.model)
        nodes, log = self.run.hardware.nodes, self.work.log("job")
        self._srun = slurm.start_nodes(self.start.folder, nodes, together, log)

    def has_ended(self) -> bool:
        assert self._srun and self.start
        self.show_job(str(slurm_job()), "RUNNING")
        with suppress(subprocess.TimeoutExpired):
            status = self._srun.wait(POLL_SECONDS)
            self.give_way_if_warned(lost_a_node=status != 0)
            if not self.work.must_start_again(self.start, lost_a_node=status != 0):
                return True
            self.begin()
        return False

    def close(self) -> None:
        if self._srun:
            for stop in (self._srun.terminate, self._srun.kill):  # the first kills its tasks
                with suppress(subprocess.TimeoutExpired):
                    self._srun.wait(_LEAVING_SECONDS)
                stop()
            self._srun.wait()


class Launcher(Launch):
    """It goes on with the copies that are left, and with any that the launcher started again."""

    _node: Child | None = None

    def begin(self) -> None:
        self._copies = Copies(self.run.store, self.run.recipe.config.compute)
        if not self._copies.leader.is_taken():
            raise InputError(
                "a launcher's rank is set here, but only `vlmflow run` and `retry` can use its "
                "other nodes. Set compute.nodes=1."
            )
        self.start, self._followers = self.work.new_start(), self._copies.followers()
        self._copies.steps.append({"start": str(self.start.folder), "followers": self._followers})
        self._node = start_node(self.work, self.start, 0, 1 + len(self._followers))

    def has_ended(self) -> bool:
        assert self._node and self.start
        time.sleep(POLL_SECONDS)
        living, statuses = self._copies.followers(), [self._node.process.poll()]
        for index, name in enumerate(self._followers, 1):
            statuses.append(self.start.facts(index).get("status", None if name in living else 1))
        if any(statuses) and self.work.spec.model and not self.start.is_stopped():
            self.start.report(RANK_LOST)  # the others would wait for it
        if None in statuses:
            return False
        if not any(statuses[1:]):
            self.give_way_if_warned()
        if again := self.work.must_start_again(self.start, lost_a_node=any(statuses)):
            self.begin()
        return not again

    def close(self) -> None:
        if self._node:
            self._node.kill()
