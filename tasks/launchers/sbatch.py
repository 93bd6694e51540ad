"""`compute.slurm`: a job for each step, which goes on if the run's own process is killed."""

import logging
import math
import sys
import time
from pathlib import Path

from vlmcore.errors import RunError
from vlmflow.tasks.compute import slurm
from vlmflow.tasks.compute.workload import POLL_SECONDS, Workload, WorkloadSpec
from vlmflow.tasks.launchers.launcher import Launcher
from vlmflow.tasks.services.deadline import Deadline

_CPUS_A_GPU = 8
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 1.0, 30.0  # sites ask not to call squeue in a loop
_LEAVING_SECONDS = 10

log = logging.getLogger(__name__)


def running_workload(run_folder: Path, wanted: WorkloadSpec) -> Workload | None:
    """The step's workload that an earlier process left in a job, if it is what is `wanted` now.

    A job of the step that does anything else is cancelled.
    """
    found = None
    for workload in _in_jobs(run_folder):
        if workload.step == wanted.step:
            job = slurm.find_job(workload.job_name)
            if job and _serves(workload.spec, wanted) and not workload.is_requested("save"):
                found = workload
            elif job:
                log.warning("%s: job %s has other settings, and is cancelled", workload.step, job)
                slurm.cancel(job)
    return found


def cancel_jobs(run_folder: Path) -> None:
    """Those that an earlier process left running."""
    for workload in _in_jobs(run_folder):
        if job := slurm.find_job(workload.job_name):
            slurm.cancel(job)


def _in_jobs(run_folder: Path) -> list[Workload]:
    return [w for w in Workload.all(run_folder) if w.exists() and w.spec.placement == "jobs"]


def _serves(running: WorkloadSpec, wanted: WorkloadSpec) -> bool:
    def essence(spec: WorkloadSpec) -> object:
        compute = spec.record.config["compute"] | {"stall_minutes": None}
        return spec.record.step(spec.step).keys, compute, spec.rung

    return essence(running) == essence(wanted) and set(wanted.shards) <= set(running.shards)


class SbatchLauncher(Launcher):
    """It submits a job, or attaches to one that is under way, and replaces one that is lost."""

    _job: str | None = None
    _state = slurm.JobState("PENDING")
    _seen: object = None  # what the job had written to the store, when last looked at

    def begin(self) -> None:
        if job := slurm.find_job(self.workload.job_name):
            log.info("%s: attached to job %s, which is under way", self.workload.step, job)
        self._follow(job or self._submit(), attempts_before=0)

    def has_ended(self) -> bool:
        time.sleep(POLL_SECONDS)
        attempts = self.workload.attempts()
        self.attempt = attempts[-1] if attempts else None
        notes = self.attempt.notes.read() if self.attempt else []
        if {"again": False} in notes:
            return True
        if (seen := (len(attempts), notes)) != self._seen:
            self._seen, self._pause, self._next_poll = seen, _FIRST_POLL_SECONDS, Deadline(0)
        if self._next_poll.passed:
            self._poll(len(attempts))
        self._show(self._state)
        return False

    def close(self) -> None:
        if self._job is None:
            return
        is_over = self.attempt is not None and {"again": False} in self.attempt.notes.read()
        leaving = Deadline(_LEAVING_SECONDS if is_over else 0)
        state = slurm.job_state(self._job)
        while state and state.name in ("RUNNING", "COMPLETING") and not leaving.passed:
            time.sleep(0.3)
            state = slurm.job_state(self._job)
        if not state or state.name not in (*slurm.ENDED, "COMPLETING"):
            slurm.cancel(self._job)
            state = slurm.JobState("CANCELLED")
        self.show_job(self._job, str(state))

    def _follow(self, job: str, attempts_before: int) -> None:
        self._job, self._attempts_before, self._seen = job, attempts_before, None
        self._show(slurm.JobState("PENDING"))

    def _poll(self, attempts: int) -> None:
        assert self._job
        self._pause = min(1.3 * self._pause, _LONGEST_POLL_SECONDS)
        self._next_poll = Deadline(self._pause)
        self._state = slurm.job_state(self._job) or self._state
        if self._state.name not in slurm.ENDED:
            return
        if any({"again": False} in attempt.notes.read() for attempt in self.workload.attempts()):
            return  # it finished just now
        if self._state.name == "CANCELLED":
            raise RunError(f"Slurm job {self._job} was cancelled")
        self.workload.require_progress()
        if attempts == self._attempts_before:
            where = self.workload.log("job")
            raise RunError(f"Slurm job {self._job} is {self._state}, and did nothing. See {where}")
        log.info("job %s is %s and was not requeued, so it is replaced", self._job, self._state)
        self._follow(self._submit(), attempts)

    def _show(self, state: slurm.JobState) -> None:
        assert self._job
        self._state, before = state, self.step.job or {}
        if (before.get("id"), before.get("state")) != (self._job, str(state)):
            log.info("%s: job %s is %s", self.workload.step, self._job, state)
        self.step.state = "running" if state.name == "RUNNING" else "waiting"
        self.show_job(self._job, str(state))

    def _submit(self) -> str:
        """A job for a few shards asks for only the nodes that those can keep busy."""
        settings, hardware = self.run.recipe.config.compute.slurm, self.run.hardware
        assert settings
        devices, path = hardware.count // hardware.nodes, self.workload.log("job")
        nodes = min(hardware.nodes, math.ceil(len(self.workload.spec.shards) / devices) or math.inf)
        options: dict[str, object] = {
            "job-name": self.workload.job_name,
            "partition": settings.partition,
            "account": settings.account,
            "time": settings.time,
            "nodes": nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": settings.cpus_per_node
            or _CPUS_A_GPU * settings.gpus_per_node
            or devices,
            # Sites that ask for `gres` refuse a job that has both.
            "gpus-per-node": "gres" not in settings.options and (settings.gpus_per_node or None),
            "signal": f"USR2@{settings.save_seconds}",
            "requeue": True,
            "no-kill": True,
            "output": path,
            "open-mode": "append",
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-P", "-m", "vlmflow.tasks.compute.batch"]
        # The name is how a later process finds the job, so the user's own is only a comment.
        own = {"comment" if key == "job-name" else key: x for key, x in settings.options.items()}
        job = slurm.submit([*command, str(self.workload.folder), str(nodes)], options | own)
        log.info("%s: submitted job %s, with its log in %s", self.workload.step, job, path)
        return job
