"""A worker holds a model on one device or a few, and claims one missing shard after another."""

import logging
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmcore.errors import VlmflowError, describe
from vlmcore.hardware import DriverError, local_devices
from vlmcore.store.runs import Runs
from vlmflow.tasks.compute.workload import POLL_SECONDS, Attempt, ShardClaim, Workload
from vlmflow.tasks.services.processes import begin_child

if TYPE_CHECKING:
    from torch import device as Device

    from vlmcore.precompute.shards import ShardComputer
    from vlmcore.steps.recipe import Recipe

log = logging.getLogger(__name__)


class Worker:
    """It computes each shard of a workload that no other worker holds."""

    def __init__(
        self,
        workload: Workload,
        recipe: "Recipe[Any]",
        devices: list["Device"],
        identity: str,
        node: str = "",
    ) -> None:
        from vlmcore.steps.precompute import TableStep
        from vlmcore.train.memory import precompute_pack_tokens

        self._workload, self._devices, record = workload, devices, workload.spec.record
        self._signature = {"worker": identity} | ({"node": node} if node else {})
        self._jobs = recipe.step(workload.step, TableStep).tables()
        wanted = set(workload.spec.shards)
        self._plan = {
            own["name"]: (own["table"], self._jobs[own["table"]].missing_among(own["keys"]))
            for own in Runs(workload.store).shard_plan(record.run, workload.step).read()
            if own["name"] in wanted and own["table"] in self._jobs
        }
        on_gpu = devices[0].type != "cpu"
        self._pack_tokens = precompute_pack_tokens(recipe.config.compute, on_gpu)
        self._may_fail = recipe.config.precompute.max_failed_rows - record.rows_failed
        self._computer: ShardComputer | None = None
        self._is_broken = False  # its model did not load, or its device may be in a bad state

    def compute_all(self) -> bool:
        """Returns False if it must be replaced. It waits for others' shards, as they may die."""
        left = self._workload.claims()
        while left := [claim for claim in left if not self._see_to(claim)]:
            if self._is_broken or not self._workload.owner.is_taken():
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _see_to(self, claim: ShardClaim) -> bool:
        """Compute the shard unless another worker has it. Returns whether it has its outcome."""
        outcome = claim.outcome()
        if not outcome and not self._is_broken and self._workload.owner.is_taken():
            with claim.lease:
                if claim.lease.try_acquire() and not claim.outcome():
                    self._try(claim)
            outcome = claim.outcome()
        self._may_fail -= len(outcome.get("failed_rows", ())) if outcome else 0
        return outcome is not None

    def _try(self, claim: ShardClaim) -> None:
        def note(**entry: Any) -> None:
            claim.journal.append(entry | self._signature)

        note(state="running")
        table, rows = self._plan[claim.name]
        keys = rows.column("key").tolist()
        try:
            computer = self._load(table)
            note(rows=0)
            started = time.perf_counter()
            failed = computer.compute(keys, max(0, self._may_fail), lambda n: note(rows=n))
        except Exception as error:
            log.exception("the shard failed", extra={"for_page": True})
            claim.fail(describe(error))
            if not (self._computer and isinstance(error, VlmflowError | OSError)):
                self._is_broken = True
        else:
            outcome = {"failed_rows": failed, "seconds": time.perf_counter() - started}
            claim.journal.append({"state": "completed", **outcome, "final": True})

    def _load(self, table: str) -> "ShardComputer":
        from vlmcore.precompute.shards import ShardComputer

        job = self._jobs[table]
        if not self._computer or self._computer.job is not job:
            self._computer = None  # frees the last table's model first
            self._computer = ShardComputer(job, job.load(*self._devices), self._pack_tokens)
        return self._computer


def main(attempt: str, identity: str, node: str, devices: str) -> None:
    begin_child()
    workload = Workload.of(Attempt(Path(attempt)))
    try:
        own = local_devices(int(devices))
    except DriverError as error:
        Attempt(Path(attempt)).report(describe(error))
        raise
    is_done = Worker(workload, open_recipe(workload), own, identity, node).compute_all()
    os._exit(0 if is_done else 1)  # an orderly exit takes seconds, with the device still held


def open_recipe(workload: Workload) -> "Recipe[Any]":
    """From the record alone, with no bucket or hub."""
    from vlmcore.steps.opening import recipe_of
    from vlmcore.store.downloads import keep_to_downloads

    keep_to_downloads(workload.store, workload.spec.record.entries)
    return recipe_of(workload.spec.record, workload.store)


if __name__ == "__main__":
    main(*sys.argv[1:])
