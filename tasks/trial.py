"""Two real steps of a config on its longest rows, and what they say of its whole run."""

import time
from typing import Any

from vlmcore.config.loading import stages_of
from vlmcore.config.run import Config
from vlmcore.data import prepare as rows
from vlmcore.hardware import GIB, find_hardware
from vlmcore.steps.opening import recipe_of
from vlmcore.steps.planning import plan_steps, require_disk, require_host
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.recipe import Recipe
from vlmcore.steps.train import Train
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.tasks import executor
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.services.progress import progress


def try_config(config: Config, scratch: Store) -> dict[str, Any]:
    """Its rows are prepared in its own store, where the real run finds them.

    Of a pipeline it tries the first stage, since the others may need that model.
    """
    inputs = RunInputs.of(next(iter(stages_of(config).values()), config))
    whole = inputs.recipe
    with whole.store:
        with progress("prepare", "row") as bar:
            whole.prepare(inputs.files, bar.advance)
        rows.require_usable(whole.prepared, config.data)
        whole.check_rows()
        planned = plan_steps(whole, find_hardware(config.compute))
        require_disk(planned, whole.store)
        require_host(planned)
        run, started = _trial_run(whole, scratch), time.monotonic()
        executor.carry_out(run)
        fixed = time.monotonic() - started
        steps = [step for plan in planned if (step := _foreseen(whole, run, plan))]
    fixed -= sum(step.pop("trial_seconds") for step in steps)
    return {
        "rows": len(run.recipe.prepared["train"].examples),
        "peak_memory_bytes": max(step.get("peak_memory_bytes", 0) for step in steps),
        "device_memory_bytes": min(
            (x.memory["device"] for x in run.record.steps if x.memory), default=run.hardware.memory
        ),
        "seconds": fixed + sum(step["seconds"] for step in steps),
        "steps": steps,
    }


def _trial_run(whole: Recipe[Any], scratch: Store) -> Run:
    runs = Runs(scratch)
    record = RunRecord(
        run=runs.new_id("trial"), identity="", is_trial=True, **whole.record_fields()
    )
    record.config["store"] = {"path": str(scratch.root)}
    record.prepared = {split: str(found.folder) for split, found in whole.prepared.items()}
    if record.pins and whole.pins.retained:
        record.pins["retained"] = str(whole.store.root / whole.pins.retained)
    record.data_report = rows.report(whole.prepared)
    return Run(recipe_of(record, scratch), record, runs.lease(record.run).acquire())


def _foreseen(whole: Recipe[Any], run: Run, plan: dict[str, Any]) -> dict[str, Any] | None:
    """A step's time in the whole run, taken to grow with the tokens."""
    name, every = plan["name"], whole.prepared["train"].examples
    step, done, longest = run.recipe.step(name), run.record.step(name), run.recipe.rows()["train"]
    shorter = every.column("tokens").mean() / longest.column("tokens").mean()
    if isinstance(step, Precompute):
        busy, workers = done.busy_seconds or 0, _workers(run, step)
        wanted = plan.get("rows_computed", len(every)) / max(1, done.rows_computed or 0)
        seconds = busy * wanted * shorter / workers
        busy /= min(workers, _shards(run, name))
        return {"name": name, "seconds": seconds, "trial_seconds": busy}
    if not isinstance(step, Train) or step.given:
        return None
    job = step.job()
    taken = [entry for entry in job.curves.read() if "train" in entry]
    schedule = whole.step(name, Train).schedule(whole.rows()["train"])
    # The first step also warms up the kernels and the allocator.
    each_row = taken[-1]["busy_seconds"] / len(job.schedule.rows_of(len(taken))) * shorter
    passes = 0 if plan["action"] == "reuse" else schedule.passes
    assert done.compute and done.memory
    return {
        "name": name,
        "seconds": each_row * passes * schedule.rows,
        "trial_seconds": sum(entry["busy_seconds"] for entry in taken),
        "steps": schedule.steps,
        "strategy": done.compute["strategy"],
        "peak_memory_bytes": int(GIB * max(entry["train"]["peak_memory_gib"] for entry in taken)),
        "memory_bytes": done.memory["planned"],
    }


def _workers(run: Run, step: Precompute) -> int:
    if not step.on_devices:
        return 1
    hardware, size = run.hardware, max((x.weight_bytes for x in step.tables().values()), default=0)
    each = hardware.devices_for(size, run.recipe.config.precompute.devices_per_model)
    return hardware.nodes * (hardware.on_each_node // each)


def _shards(run: Run, step: str) -> int:
    return max(1, len(run.runs.shard_plan(run.record.run, step).read()))
