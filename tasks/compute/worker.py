"""A worker holds a model on one device or a few, and claims one missing shard after another."""

import logging
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmcore.errors import VlmflowError, describe
from vlmcore.store.runs import Runs
from vlmflow.tasks.compute.processes import begin_child
from vlmflow.tasks.compute.work import POLL_SECONDS, Claim, Work

if TYPE_CHECKING:
    from torch import device as Device

    from vlmcore.precompute.shards import ShardComputer
    from vlmcore.recipes.base import Recipe

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        work: Work,
        recipe: "Recipe[Any]",
        devices: list["Device"],
        identity: str,
        node: str = "",
    ) -> None:
        from vlmcore.recipes.steps import TableStep
        from vlmcore.train.memory import precompute_pack_tokens

        self._work, self._devices, record = work, devices, work.spec.record
        self._signature = {"worker": identity} | ({"node": node} if node else {})
        self._jobs = recipe.step(work.step, TableStep).tables()
        wanted = set(work.spec.shards)
        self._plan = {
            own["name"]: (own["table"], self._jobs[own["table"]].missing_among(own["keys"]))
            for own in Runs(work.store).shard_plan(record.run, work.step).read()
            if own["name"] in wanted and own["table"] in self._jobs
        }
        on_gpu = devices[0].type == "cuda"
        self._pack_tokens = precompute_pack_tokens(recipe.config.compute, on_gpu)
        self._may_fail = recipe.config.precompute.max_failed_rows - record.rows_failed
        self._computer: ShardComputer | None = None
        self._is_broken = False  # its model did not load, or its device may be in a bad state

    def compute_all(self) -> bool:
        """Returns False if it must be replaced. It waits for others' shards, as they may die."""
        left = self._work.claims()
        while left := [claim for claim in left if not self._see_to(claim)]:
            if self._is_broken or not self._work.owner.is_taken():
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _see_to(self, claim: Claim) -> bool:
        """Compute the shard unless another worker has it. Returns whether it has its outcome."""
        outcome = claim.outcome()
        if not outcome and not self._is_broken and self._work.owner.is_taken():
            with claim.lease:
                if claim.lease.try_acquire() and not claim.outcome():
                    self._try(claim)
            outcome = claim.outcome()
        self._may_fail -= len(outcome.get("failed_rows", ())) if outcome else 0
        return outcome is not None

    def _try(self, claim: Claim) -> None:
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


def main(start: str, identity: str, node: str, devices: str) -> None:
    begin_child()
    from vlmcore.hardware import local_devices

    work = Work(Path(start).parents[1])
    worker = Worker(work, open_recipe(work), local_devices(int(devices)), identity, node)
    is_done = worker.compute_all()
    os._exit(0 if is_done else 1)  # an orderly exit takes seconds, with the device still held


def open_recipe(work: Work) -> "Recipe[Any]":
    """From the record alone, with no bucket or hub."""
    from vlmcore.recipes.opening import recipe_of
    from vlmcore.store.downloads import keep_to_downloads

    keep_to_downloads(work.store, work.spec.record.entries)
    return recipe_of(work.spec.record, work.store)


if __name__ == "__main__":
    main(*sys.argv[1:])
