"""The ways to start a workload's nodes that end with the run: all but a job of its own."""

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
from vlmflow.tasks.compute.fork_server import ForkServer
from vlmflow.tasks.compute.node import start_node
from vlmflow.tasks.compute.ranks import RANK_LOST
from vlmflow.tasks.compute.worker import Worker
from vlmflow.tasks.compute.workload import POLL_SECONDS, Attempt, Workload
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.services.deadline import Deadline
from vlmflow.tasks.services.processes import Child, Process
from vlmflow.tasks.services.stacks import child_stacks

_LEAVING_SECONDS = 10
_STACKS_SECONDS = 120


class Launcher(ABC):
    """A workload's nodes, from their start until `close`."""

    def __init__(self, run: Run, workload: Workload) -> None:
        self.run, self.workload, self.step = run, workload, run.record.step(workload.step)
        self.attempt: Attempt | None = None  # the latest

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
        found = self.attempt and self.attempt.cause("error", "bad input", "stopped")
        if found and found["kind"] == "bad input":
            raise InputError(found["cause"])
        if not found:
            self.run.save()  # a disk that kept them from saying now fails here
        return found["cause"] if found else None

    def stacks(self, logs: Path) -> str:
        if not (attempt := self.attempt):
            return ""
        self.workload.request("stacks")
        nodes, deadline = range(len(list(attempt.folder.glob("node-*")))), Deadline(_STACKS_SECONDS)
        while not (all("stacks" in attempt.facts(n) for n in nodes) or deadline.passed):
            time.sleep(POLL_SECONDS)
        return "".join(
            f"Node {facts.get('name')}\n\n{facts.get('stacks', 'It did not answer.')}\n"
            for facts in map(attempt.facts, nodes)
        )

    def training_log(self) -> str | None:
        """The first node's, once its ranks have been started."""
        return self.attempt.facts(0).get("log") if self.attempt else None

    def show_job(self, job: str, state: str) -> None:
        log = self.training_log() or str(self.workload.log("job"))
        if self.step.job != (shown := {"id": job, "state": state, "log": log}):
            self.step.job = shown
            self.run.save()

    def give_way_if_warned(self, lost_a_node: bool = False) -> None:
        """For a run that is itself on the nodes that are being taken away.

        Once a node is lost, `srun` ends the others with SIGTERM, which is then no such warning.
        """
        warning = self.attempt and self.attempt.cause("warning")
        if not warning or self.workload.is_done():
            return
        if is_time_limit := "SIGUSR2" in warning["cause"]:
            self.run.preemption.received.set()
        if is_time_limit or not lost_a_node:
            raise RunError(f"{warning['cause']}. The same command continues from what is stored.")


class ThreadLauncher(Launcher):
    """A thread of the run's own process, for a step that needs no device."""

    def __init__(self, run: Run, workload: Workload, on_devices: bool) -> None:
        super().__init__(run, workload)
        import torch

        self._device = local_device() if on_devices else torch.device("cpu")
        self._thread = Thread(target=self._carry_out, name=workload.step, daemon=True)
        self._error: Exception | None = None

    def begin(self) -> None:
        self.attempt = self.workload.new_attempt()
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
        assert self.attempt
        try:
            if self.workload.spec.model:
                rank.train(
                    self.workload, self.attempt, self.run.recipe, self.run.hardware, self._device
                )
            else:
                Worker(self.workload, self.run.recipe, [self._device], "own").compute_all()
        except Exception as error:
            self._error = error


class LocalLauncher(Launcher):
    """On this machine: in the fork server if there is one, and else in a new process."""

    _node: ForkServer | Process | None = None

    def begin(self) -> None:
        self.attempt, server = self.workload.new_attempt(), ForkServer.current
        if self.run.recipe.config.compute.fork and server and server.process.status is None:
            self._node = server
            server.send(self.attempt)
        else:
            self._node = start_node(self.workload, self.attempt, 0, 1)

    def has_ended(self) -> bool:
        assert self._node
        if ended := self._node.has_ended(POLL_SECONDS):
            self.give_way_if_warned()
        return ended

    def close(self) -> None:
        if self._node:
            self._node.kill()

    def stacks(self, logs: Path) -> str:
        return child_stacks(logs)


class SrunLauncher(Launcher):
    """It goes on with the nodes that are left, since a job cannot be given new ones."""

    _srun: subprocess.Popen[bytes] | None = None

    def begin(self) -> None:
        self.attempt, together = self.workload.new_attempt(), bool(self.workload.spec.model)
        nodes, log = self.run.hardware.nodes, self.workload.log("job")
        self._srun = slurm.start_nodes(self.attempt.folder, nodes, together, log)

    def has_ended(self) -> bool:
        assert self._srun and self.attempt
        self.show_job(str(slurm_job()), "RUNNING")
        with suppress(subprocess.TimeoutExpired):
            status = self._srun.wait(POLL_SECONDS)
            self.give_way_if_warned(lost_a_node=status != 0)
            if not self.workload.must_start_again(self.attempt, lost_a_node=status != 0):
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


class CopiesLauncher(Launcher):
    """It goes on with the copies that are left, and with any that the launcher started again."""

    _node: Child | None = None

    def begin(self) -> None:
        self._copies = Copies(self.run.store, self.run.recipe.config.compute)
        if not self._copies.leader.is_taken():
            raise InputError(
                "a launcher's rank is set here, but only `vlmflow run` and `retry` can use its "
                "other nodes. Set compute.nodes=1."
            )
        self.attempt, self._followers = self.workload.new_attempt(), self._copies.followers()
        self._copies.steps.append({"start": str(self.attempt.folder), "followers": self._followers})
        self._node = start_node(self.workload, self.attempt, 0, 1 + len(self._followers))

    def has_ended(self) -> bool:
        assert self._node and self.attempt
        time.sleep(POLL_SECONDS)
        living, statuses = self._copies.followers(), [self._node.process.poll()]
        for index, name in enumerate(self._followers, 1):
            statuses.append(self.attempt.facts(index).get("status", None if name in living else 1))
        if any(statuses) and self.workload.spec.model and not self.attempt.is_stopped():
            self.attempt.report(RANK_LOST)  # the others would wait for it
        if None in statuses:
            return False
        if not any(statuses[1:]):
            self.give_way_if_warned()
        if again := self.workload.must_start_again(self.attempt, lost_a_node=any(statuses)):
            self.begin()
        return not again

    def close(self) -> None:
        if self._node:
            self._node.kill()
