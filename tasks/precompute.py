"""Steps that fill tables. Workers claim the shards, and a task for each follows it in the store."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass

from vlmcore.errors import RunError
from vlmcore.precompute.job import TableJob
from vlmcore.precompute.shards import too_many_failed
from vlmcore.steps.precompute import TableStep
from vlmcore.store.files import entries, refresh_listing
from vlmcore.store.journal import Entry
from vlmcore.store.runs import INTERRUPTED, UNFINISHED, StepRecord
from vlmflow.tasks.compute.workload import ShardClaim
from vlmflow.tasks.launchers.launcher import Launcher
from vlmflow.tasks.launchers.placing import holding_devices, launched
from vlmflow.tasks.runs.run import Run, ShowShard
from vlmflow.tasks.services.progress import Bar, progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shard:
    """The keys of the rows that one task computes."""

    name: str
    table: str
    keys: list[str]


def precompute(run: Run, name: str) -> None:
    with run.step(name) as step:
        fill_tables(run, step)
        run.record_results(name, run.recipe.step(name, TableStep).results())


def retry_task(run: Run) -> None:
    """Compute `run.only_task` alone."""
    assert run.only_task is not None
    with run.step(run.only_task.partition("/")[0]) as step:
        if earlier := run.recipe.step(step.name).waits_for():
            raise RunError(f"{earlier.label} has to be done again first. Finish the whole run.")
        fill_tables(run, step)


def fill_all_tables(run: Run, step: StepRecord) -> None:
    """What some tables hold may call for more, as a cut answer does."""
    if run.recipe.step(step.name, TableStep).tables():
        fill_tables(run, step)
        while not run.recipe.step(step.name).is_done():
            fill_tables(run, step)


def fill_tables(run: Run, step: StepRecord) -> None:
    planned = run.recipe.step(step.name, TableStep)
    jobs, failed_before = planned.tables(), len(step.failed_rows)
    step.keys = {name: job.table.entry.key for name, job in jobs.items()}
    step.output = next((str(job.table.entry.folder) for job in jobs.values()), None)
    step.rows_computed_earlier, step.rows_computed = step.rows_ever_computed or None, 0
    for job in jobs.values():
        run.mirror.follow(step.name, job.table.entry)
    if shards := _unfinished_shards(run, step, jobs):
        with holding_devices(run, step) if planned.on_devices else nullcontext():
            # Another run may have computed these rows while this one waited.
            shards = _unfinished_shards(run, step, jobs)
            if wanted := [shard for shard in shards if run.only_task in (None, shard.name)]:
                _compute(run, step, wanted, planned.on_devices, jobs)
        for job in jobs.values():
            refresh_listing(job.table.entry.folder / "shards")
            job.table.refresh()
        if len(step.failed_rows) > failed_before:
            run.reload_recipe()  # which leaves those rows out
    if left := [shard for shard in shards if run.only_task not in (None, shard.name)]:
        step.state, step.error = (
            "failed",
            f"{UNFINISHED} compute {len(left)} more, from {left[0].name}",
        )
    elif not shards:
        step.state = "reused"
        found = f"all {step.rows_reused} rows are stored" if jobs else "this run does not need it"
        log.info("%s: %s", step.name, found)


def _unfinished_shards(run: Run, step: StepRecord, jobs: Mapping[str, TableJob]) -> list[Shard]:
    """A task that is in the run's plan keeps its rows. Rows that no task has get new ones."""
    plan, journal = (
        run.runs.shard_plan(run.record.run, step.name),
        run.runs.task_journal(run.record.run),
    )
    planned = [Shard(**entry) for entry in plan.read()]
    missing = {}
    for table, job in jobs.items():
        job.table.refresh()
        missing[table] = dict.fromkeys(job.missing())
        assigned = {key for shard in planned if shard.table == table for key in shard.keys}
        new = [key for key in missing[table] if key not in assigned]
        for keys in job.cut(new, run.recipe.config.precompute):
            number = int(planned[-1].name.rpartition("/")[2]) + 1 if planned else 0
            planned.append(Shard(f"{step.name}/{number:04d}", table, keys))
            plan.append(vars(planned[-1]))
    wanted = sum(job.row_count for job in jobs.values())
    step.rows_reused = wanted - sum(map(len, missing.values()))
    states = {name: task["state"] for name, task in run.runs.tasks(run.record).items()}
    unfinished, changes = [], []
    for shard in planned:
        if keys := [key for key in shard.keys if key in missing.get(shard.table, ())]:
            unfinished.append(Shard(shard.name, shard.table, keys))
        # A task that failed keeps its cause until it is tried again.
        if states.get(shard.name) not in (("pending", "failed") if keys else ("completed",)):
            state = "pending" if keys else "completed"
            changes.append({"name": shard.name, "state": state, "rows": len(shard.keys)})
    journal.append(*changes)
    run.save()
    return unfinished


def _compute(
    run: Run, step: StepRecord, shards: list[Shard], on_devices: bool, jobs: Mapping[str, TableJob]
) -> None:
    """One shard's failure does not stop the others, whose work a retry then keeps."""
    names = [shard.name for shard in shards]
    size = max(job.weight_bytes for job in jobs.values()) if len(run.hardware.gpus) > 1 else 0
    with (
        progress(step.name, "row", sum(len(shard.keys) for shard in shards)) as bar,
        run.monitor.shard_tasks(step.name, at_once=2 * run.hardware.count) as show,
        launched(run, step, names, on_devices=on_devices, weight_bytes=size) as launcher,
    ):
        tasks = _Tasks(launcher, shards, bar, show)
        cause = INTERRUPTED
        try:
            while not launcher.has_ended():
                tasks.update()
            tasks.update()
            if tasks.open:
                cause = (
                    launcher.cause() or f"its node was killed. See {launcher.workload.log('job')}"
                )
        finally:
            tasks.abandon(cause)
    if failed := sorted(tasks.errors):
        others = f" ({len(failed) - 1} more failed too)" if len(failed) > 1 else ""
        raise RunError(f"{failed[0]} failed{others}: {tasks.errors[failed[0]]}")
    if tasks.open:
        raise RunError(f"{step.name} failed: {cause}")


class _Tasks:
    """Takes what workers say of their shards to the record, the progress bar and the monitor."""

    def __init__(self, launcher: Launcher, shards: list[Shard], bar: Bar, show: ShowShard) -> None:
        self._run, self._step, self._bar, self._show = launcher.run, launcher.step, bar, show
        self._folder = launcher.workload.folder / "shards"
        self._rows = {shard.name: len(shard.keys) for shard in shards}
        self._begun: dict[str, tuple[Future[None], Entry]] = {}  # each task, and how far it is
        self.open = {shard.name: ShardClaim(launcher.workload, shard.name) for shard in shards}
        self.errors: dict[str, str] = {}

    def update(self) -> None:
        count = len(self.open)
        for path in entries(self._folder):
            if claim := self.open.get(f"{self._step.name}/{path.name}"):
                for entry in claim.journal.read_new():
                    self._take_in(claim.name, entry)
        if len(self.open) < count:
            self._run.save()

    def abandon(self, cause: str) -> None:
        for name, (outcome, _) in self._begun.items():
            outcome.set_exception(RunError(self.errors.get(name, cause)))

    def _take_in(self, name: str, entry: Entry) -> None:
        if name not in self._begun:
            self._begun[name] = (Future(), {"done": 0})
            self._show(name, self._begun[name][0])
        outcome, seen = self._begun[name]
        if "rows" in entry:
            seen["done"] += entry["rows"]
            self._bar.advance(entry["rows"])
            return
        if entry["state"] == "running":
            seen["node"] = entry.get("node")
        if entry["state"] == "completed":
            entry = self._accept(name, entry)
        if entry["state"] != "completed" and seen["done"]:
            self._bar.advance(-seen["done"])
            seen["done"] = 0
        if error := entry.get("error"):
            log.warning("%s failed: %s", name, error)
            self.errors[name] = error
        task = {"name": name, "state": entry["state"], "rows": self._rows[name]}
        task |= {key: x for key, x in (("node", seen.get("node")), ("error", error)) if x}
        self._run.runs.task_journal(self._run.record.run).append(task)
        if entry.get("final"):
            del self.open[name], self._begun[name]
            outcome.set_exception(RunError(error)) if error else outcome.set_result(None)

    def _accept(self, name: str, entry: Entry) -> Entry:
        failed, allowed = entry["failed_rows"], self._run.recipe.config.precompute.max_failed_rows
        if failed and self._run.record.rows_failed + len(failed) > allowed:
            # Other workers used the allowance up meanwhile.
            return {"state": "failed", "error": too_many_failed(failed.values()), "final": True}
        self.errors.pop(name, None)
        with self._run.lock:
            self._step.failed_rows.update(failed)
            computed = self._rows[name] - len(failed)
            self._step.rows_computed = (self._step.rows_computed or 0) + computed
            self._step.busy_seconds = (self._step.busy_seconds or 0) + entry.get("seconds", 0)
        for reason in failed.values():
            log.warning("%s goes on without %s", self._step.name, reason)
        return entry
