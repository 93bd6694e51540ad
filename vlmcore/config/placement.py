"""Where a run's steps are carried out, from its `compute` section and what started it."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from typing import Literal

from vlmcore.config.compute import Compute
from vlmcore.errors import InputError

_RANK = ("PET_NODE_RANK", "NODE_RANK", "RANK")
_NODES = ("PET_NNODES", "NNODES", "NUM_NODES", "NODE_COUNT", "WORLD_SIZE")
_ADDRESS, _PORT = ("PET_MASTER_ADDR", "MASTER_ADDR"), ("PET_MASTER_PORT", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    """`local`: this machine. `jobs`: a Slurm job for each step. `allocation`: the nodes of the
    Slurm job that this process is in. `copies`: a launcher started this command on each node.
    """

    kind: Literal["local", "jobs", "allocation", "copies"] = "local"
    nodes: int = 1
    gpus: int | None = None  # on each node, where this machine may be unlike them
    index: int = 0  # of this copy
    launch: str = ""  # what the copies of one launch have in common
    address: str | None = None  # of copy 0


def find_placement(compute: Compute) -> Placement:
    if compute.slurm:
        return Placement("jobs", compute.nodes or 1, compute.slurm.gpus_per_node)
    placement = _in_slurm(compute) or _in_launcher(compute) or Placement()
    if compute.nodes and compute.nodes > placement.nodes:
        raise InputError(
            f"compute.nodes is {compute.nodes}, and this command was started on {placement.nodes}. "
            "Set compute.slurm, or start it in a Slurm allocation or once on each node."
        )
    return placement


def slurm_job() -> str | None:
    """The Slurm job that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def _in_slurm(compute: Compute) -> Placement | None:
    if not (job := slurm_job()):
        return None
    copies = _number("SLURM_STEP_NUM_TASKS") or 1
    if copies > 1 and "SLURM_PTY_PORT" not in os.environ:  # `srun vlmflow run`
        _require_one_copy_a_node(copies == _number("SLURM_STEP_NUM_NODES"))
        launch = [job, *map(os.environ.get, ("SLURM_STEP_ID", "SLURM_RESTART_COUNT"))]
        return Placement("copies", copies, index=_number("SLURM_PROCID") or 0, launch=str(launch))
    if not shutil.which("srun"):  # a container
        return None
    nodes = _number("SLURM_JOB_NUM_NODES") or 1
    nodes = min(nodes, compute.nodes or nodes)
    if "SLURMD_NODENAME" not in os.environ:  # the shell of `salloc`, on a login node
        return Placement("allocation", nodes, _allocated_gpus(job))
    return Placement("allocation", nodes) if nodes > 1 else None


def _in_launcher(compute: Compute) -> Placement | None:
    index, address = _number(*_RANK), _first(*_ADDRESS)
    if index is None or address is None:
        return None
    _require_one_copy_a_node(not _number("LOCAL_RANK"))
    nodes = compute.nodes or _number(*_NODES) or 1
    if index >= nodes:
        raise InputError(f"this copy has rank {index} of {nodes} nodes. Check compute.nodes.")
    launch = f"{address}:{_first(*_PORT)}"
    return Placement("copies", nodes, None, index, launch, address) if nodes > 1 else None


def _require_one_copy_a_node(holds: bool) -> None:
    if not holds:
        raise InputError("start one copy of vlmflow on each node. It starts the GPUs' processes.")


@cache
def _allocated_gpus(job: str) -> int:
    shown = subprocess.run(
        ["scontrol", "--details", "show", "job", job], capture_output=True, text=True, check=False
    )
    if shown.returncode:
        raise InputError(f"SLURM_JOB_ID is {job}, of which Slurm says: {shown.stderr.strip()}")
    counts = re.findall(r"\bGRES=(?:\S*,)?gpu(?::[^:(\s]+)?:(\d+)\(", shown.stdout)
    return min(map(int, counts), default=0)


def _first(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _number(*names: str) -> int | None:
    name = next((name for name in names if os.environ.get(name)), None)
    if name is None:
        return None
    if not os.environ[name].isdecimal():
        raise InputError(f"{name} is {os.environ[name]!r}, and should be a whole number")
    return int(os.environ[name])
