"""A step's workload as the store holds it: all that its nodes need, and all that they leave.

    runs/RUN/work/STEP.TOKEN/
        spec        what to do, with a copy of the run's record
        requests    `save` or `stacks`, from the run
        shards/N    a shard's tries. Its lock is the claim on the shard.
        starts/N/   each attempt of its nodes: who came, and why they stopped

Each file is a journal with one writer at a time, which a network file system needs. The nodes
end when whoever started them gives up the lease `owner`.
"""

import secrets
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from vlmcore.errors import RunError
from vlmcore.hardware import Hardware
from vlmcore.store.checkpoints import Checkpoints
from vlmcore.store.files import entries, refresh_listing, remove
from vlmcore.store.journal import Entry, Journal
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmcore.store.rungs import Rung
from vlmcore.store.runs import RunRecord

POLL_SECONDS = 0.1
JOIN_SECONDS = 1800  # for all the nodes to show up, once they are allocated
_MOST_SETBACKS = 5

# A `warning` is a scheduler's signal, which lets training save. The others stop every node.
CauseKind = Literal["error", "bad input", "stopped", "warning"]


class WorkloadSpec(BaseModel):
    """What a step's nodes are to do."""

    record: RunRecord
    step: str
    placement: str
    shards: list[str] = []  # to compute, by their names in the run's plan
    weight_bytes: int = 0  # of their largest model, where GPUs might have to share it
    model: Path | None = None  # to train: its entry in the store
    rung: Rung | None = None  # at which that training pauses
    checkup: bool = False  # its nodes and ranks check themselves, and leave `model` unmade
    hardware: Hardware | None = None  # else each node looks for itself
    address: str | None = None  # of the first node, if a launcher gave one


class ShardClaim:
    """A shard's tries. Only the holder of `lease` adds to them."""

    def __init__(self, workload: "Workload", name: str) -> None:
        self.name, self._retries = name, workload.retries
        self.journal = Journal(workload.folder / "shards" / name.rpartition("/")[2])
        self.lease = Lease(self.journal.path)

    def outcome(self) -> Entry | None:
        """Once the shard is completed, or has failed for the last time."""
        return next((entry for entry in self.journal.read() if entry.get("final")), None)

    def fail(self, error: str) -> None:
        failures = sum(entry.get("state") == "failed" for entry in self.journal.read())
        self.journal.append({"state": "failed", "error": error, "final": failures >= self._retries})


class Attempt:
    """One start of a workload's nodes. There is another if some are lost."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes = Journal(folder / "notes")  # of whoever started the nodes

    def node(self, index: int) -> Journal:
        return Journal(self.folder / f"node-{index}")

    def facts(self, index: int) -> Entry:
        """All that a node has said of itself."""
        return {key: value for entry in self.node(index).read() for key, value in entry.items()}

    @property
    def training(self) -> Journal:
        """Rank 0's choice of `compute`."""
        return Journal(self.folder / "training")

    def report(self, cause: str, kind: CauseKind = "error") -> None:
        name = f"cause-{time.time_ns()}-{secrets.token_hex(2)}"
        Journal(self.folder / name).append({"cause": cause, "kind": kind})

    def cause(self, *kinds: CauseKind) -> Entry | None:
        """The first of these kinds, since the others may have followed from it."""
        paths = (path for path in entries(self.folder) if path.name.startswith("cause-"))
        found = (entry for path in paths for entry in Journal(path).read())
        return next((entry for entry in found if entry["kind"] in kinds), None)

    def is_stopped(self) -> bool:
        return bool(self.cause("error", "bad input", "stopped"))


class Workload:
    """The folder through which a run and a step's nodes tell each other everything."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.step = folder, folder.name.rpartition(".")[0]
        self.run_folder = folder.parents[1]
        self.store = Store(folder.parents[3])
        self.owner = Lease(folder / "owner")
        self._spec, self._requests = Journal(folder / "spec"), Journal(folder / "requests")

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        return cls(attempt.folder.parents[1])

    @classmethod
    def create(cls, run_folder: Path, spec: WorkloadSpec) -> Self:
        workload = cls(run_folder / "work" / f"{spec.step}.{secrets.token_hex(4)}")
        workload._requests.append()  # or NFS would remember its absence for a minute
        workload._spec.append(spec.model_dump(mode="json"))
        return workload

    @classmethod
    def all(cls, run_folder: Path) -> list[Self]:
        return [cls(folder) for folder in entries(run_folder / "work")]

    @cached_property
    def spec(self) -> WorkloadSpec:
        refresh_listing(self.folder)
        for fields in self._spec.read():
            return WorkloadSpec.model_validate(fields)
        raise RunError(f"{self.folder} cannot be seen here. All nodes must share store.path.")

    @property
    def retries(self) -> int:
        return self.spec.record.config["precompute"]["retries"]

    @property
    def job_name(self) -> str:
        return f"{self.run_folder.name}.{self.folder.name}"

    def log(self, *which: object) -> Path:
        name = "-".join(str(part) for part in (self.step, *which) if part is not None)
        return self.run_folder / "logs" / f"{name}.log"

    def exists(self) -> bool:
        return self._spec.path.exists()

    def remove(self) -> None:
        with suppress(OSError):  # the run's own outcome matters more
            remove(self.folder)

    def request(self, what: Literal["save", "stacks"]) -> None:
        self._requests.append({"request": what})

    def is_requested(self, what: Literal["save", "stacks"]) -> bool:
        return {"request": what} in self._requests.read()

    def claims(self) -> list[ShardClaim]:
        return [ShardClaim(self, name) for name in self.spec.shards]

    def is_done(self) -> bool:
        if self.spec.model:
            refresh_listing(self.spec.model)
            is_paused = self.spec.rung is not None and self.spec.rung.is_reached()
            return is_paused or (self.spec.model / "model").exists()
        return all(claim.outcome() for claim in self.claims())

    def attempts(self) -> list[Attempt]:
        return [Attempt(folder) for folder in entries(self.folder / "starts")]

    def new_attempt(self) -> Attempt:
        self.require_progress()
        attempt = Attempt(self.folder / "starts" / f"{len(self.attempts()):04d}")
        attempt.notes.append({"progress": self._progress()})
        return attempt

    def require_progress(self) -> None:
        progress = {"progress": self._progress()}
        if sum(progress in attempt.notes.read() for attempt in self.attempts()) > _MOST_SETBACKS:
            raise RunError(
                f"{self.step} lost its nodes {_MOST_SETBACKS + 1} times, and saved nothing. "
                f"See {self.log('job')}"
            )

    def must_start_again(self, attempt: Attempt, lost_a_node: bool) -> bool:
        was_cut_short = lost_a_node or attempt.cause("warning") is not None
        is_wanted = self.exists() and not self.is_requested("save")
        return was_cut_short and is_wanted and not self.is_done()

    def _progress(self) -> int:
        if self.spec.model:
            return max((saved.step for saved in Checkpoints(self.spec.model).all()), default=0)
        return sum(claim.outcome() is not None for claim in self.claims())
