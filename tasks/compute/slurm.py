"""Slurm's commands, which get a list of arguments, and no shell."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmcore.config.compute import Compute
from vlmcore.config.placement import slurm_job
from vlmcore.errors import InputError, RunError, redact
from vlmflow.tasks.services.access import PASSWORD_VARIABLE

_ANSWER_SECONDS = 120
_TAIL_LINES, _TAIL_BYTES = 10, 4000
# The others describe the tasks of the job that this process is in, and would pass for options.
_JOB_VARIABLES = ("SLURM_JOB_", "SLURM_CONF", "SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT")
# A job calls no server, and Slurm may keep its environment in its accounting database.
_SECRETS = (PASSWORD_VARIABLE, "PREFECT_API_AUTH_STRING")
ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", "UNKNOWN"),
)


@dataclass(frozen=True)
class JobState:
    """A job as `squeue` shows it."""

    name: str  # `UNKNOWN` once Slurm has forgotten the job
    reason: str = "None"
    nodes: int = 0

    def __str__(self) -> str:
        waits = self.name == "PENDING" and self.reason != "None"
        return f"{self.name} ({self.reason})" if waits else self.name


def require_slurm(compute: Compute, store: Path) -> None:
    """Asked before `prepare`, which can take hours."""
    if compute.slurm is None:
        return
    if absent := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]:
        raise InputError(f"compute.slurm is set, and this machine has no {absent[0]}")
    if found := re.search(r"[%\\\x00-\x1f]", str(store)):
        raise InputError(f"store.path: Slurm cannot write logs to a path that has {found[0]!r}")


def job_state(job: str) -> JobState | None:
    """None while the controller does not answer. Not all sites run `sacct`."""
    shown = _call("squeue", "--noheader", "--states=all", "--format=%T|%D|%r", f"--jobs={job}")
    if shown.returncode:
        return JobState("UNKNOWN") if "Invalid job id" in shown.stderr else None
    if not shown.stdout.strip():
        return JobState("UNKNOWN")
    name, nodes, reason = shown.stdout.splitlines()[0].strip().split("|", 2)
    return JobState(name, reason, int(nodes) if nodes.isdecimal() else 0)


def find_job(name: str) -> str | None:
    """This user's job of that name, if it is queued or running."""
    shown = _call("squeue", "--noheader", "--format=%i", f"--user={os.getuid()}", f"--name={name}")
    if shown.returncode:  # taking that for none could start the same job twice
        raise RunError(f"Slurm did not say whether {name} is running: {shown.stderr.strip()}")
    return next(iter(shown.stdout.split()), None)


def submit(command: list[str], options: Mapping[str, object]) -> str:
    """Returns the job's id. An option is left out if it is None or False."""
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in options.items()
        if value is not None and value is not False
    ]
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    kept = ("SLURM_CONF",) if slurm_job() else ("SLURM_",)  # or it would inherit this job's shape
    answer = _call("sbatch", "--parsable", *flags, input=script, env=_environment(kept))
    if answer.returncode:
        raise InputError(f"compute.slurm: Slurm refused the job: {' '.join(answer.stderr.split())}")
    return answer.stdout.strip().partition(";")[0]


def start_nodes(attempt: Path, nodes: int, together: bool, log: Path) -> subprocess.Popen[bytes]:
    """`srun` a step on the nodes of this job. Nodes that work `together` end with any of them."""
    job = str(slurm_job())
    if (state := job_state(job)) and state.name != "RUNNING":
        raise RunError(f"Slurm job {job} is {state}")
    nodes = min(nodes, (state and state.nodes) or nodes)  # a job with `--no-kill` outlives a node
    command = [
        *("srun", f"--jobid={job}", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
        # Without --whole, some versions of srun give a task one CPU of the job's.
        *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered"),
        *("--wait=0", f"--kill-on-bad-exit={int(together)}", *["--no-kill"] * (not together)),
        *(sys.executable, "-P", "-m", "vlmflow.tasks.compute.node", str(attempt)),
    ]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            env=_environment(_JOB_VARIABLES),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def log_tail(path: str) -> list[str]:
    """The last lines of a job's log, of which there are none while it is in the queue."""
    try:
        with Path(path).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return redact(file.read().decode(errors="replace")).splitlines()[-_TAIL_LINES:]
    except OSError:
        return []


def requeue(job: str) -> str | None:
    """Returns why not, if Slurm refuses."""
    answer = _call("scontrol", "requeue", job)
    return (answer.stderr.strip() or "it failed") if answer.returncode else None


def cancel(job: str) -> None:
    _call("scancel", job)


def _environment(kept: tuple[str, ...]) -> dict[str, str]:
    own = [(name, x) for name, x in os.environ.items() if name not in _SECRETS]
    return {name: x for name, x in own if not name.startswith("SLURM_") or name.startswith(kept)}


def _call(*command: str, **options: Any) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=False, **options
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
