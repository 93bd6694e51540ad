"""A training step: the task starts torchrun, follows it, and owns every process under it."""

import logging
import subprocess
from contextlib import suppress

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.devices import device_environment, holding, holding_devices
from tasks.evaluate import record_results
from tasks.processes import Child
from tasks.progress import Bar, progress
from tasks.run import Run
from vlmcore.errors import RunError
from vlmcore.store.journal import Entry, Journal
from vlmcore.store.runs import StepRecord
from vlmcore.train.job import TrainJob

log = logging.getLogger(__name__)


def train(run: Run, name: str) -> None:
    with run.step(name) as step:
        options = _train.with_options(name=name, task_run_name=name)
        run.upstream = [options(run, name, wait_for=run.upstream, return_state=True)]
        if run.upstream[0].result():
            step.state = "reused"


@task(cache_policy=NO_CACHE, persist_result=False)
def _train(run: Run, name: str) -> bool:
    """Returns whether the model was stored already."""
    run.tasks_started += 1
    job, step = run.recipe.training(name), run.record.step(name)
    step.keys = {"model": job.entry.key, "rows": job.entry.description["rows"]}
    step.keys |= {"held_out": job.held_out_key} if job.held_out else {}
    lease = run.store.lease(f"training/{job.entry.key}")
    with holding(lease, run, step, "another run that is training the same model"):
        step.curves = None if job.given else str(job.curves.path)
        if reused := job.is_finished():
            log.info("%s: this model is stored", name)
        else:
            with holding_devices(run, step):
                _launch(run, step, job)
    if points := [entry["train"] for entry in job.curves.read() if "train" in entry]:
        step.first, step.last = points[0], points[-1]
    if results := run.recipe.stage_results(name):
        record_results(run, step, results)
    step.output = run.record.model = str(job.model_folder)
    return reused


def _launch(run: Run, step: StepRecord, job: TrainJob) -> None:
    choice = run.recipe.choose_compute(step.name, run.hardware)
    step.compute = choice.compute.model_dump(mode="json")
    run.save()
    log.info(
        "%s: %d steps on %d rows. %s",
        step.name,
        job.schedule.steps,
        len(job.examples),
        choice.why,
    )
    errors = Journal(run.folder / "logs" / f"{step.name}-errors.jsonl")
    errors.path.unlink(missing_ok=True)
    curves = job.curves
    curves.read_new()  # the ranks rewrite the file as they start, and it is then read again
    arguments = [
        *("--nproc-per-node", run.hardware.count, "--local-addr", "127.0.0.1"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--rdzv-id", run.record.run),
        *("--module", "tasks.rank", run.store.root, run.record.run, step.name, errors.path),
    ]
    log_file, environment = (
        run.folder / "logs" / f"{step.name}.log",
        device_environment(run.hardware),
    )
    with (
        progress(step.name, "step", job.schedule.steps) as bar,
        Child("torch.distributed.run", arguments, log_file, environment) as ranks,
    ):
        while ranks.process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                ranks.process.wait(0.25)
            _show(curves.read_new(), bar, run)
    if ranks.process.returncode or not job.is_finished():
        cause = next((entry["cause"] for entry in errors.read()), "a rank was killed")
        raise RunError(f"{step.name} failed: {cause.rstrip('.')}. The log is {log_file}")


def _show(entries: list[Entry], bar: Bar, run: Run) -> None:
    for entry in entries:
        if rows := entry.get("skipped_rows"):
            log.warning("step %d was not finite and is skipped: %s", entry["step"], ", ".join(rows))
        if entry["step"] == 1 and "train" in entry and (doubt := run.recipe.doubt(entry["train"])):
            log.warning("%s", doubt)
    if points := [entry for entry in entries if "loss" in entry.get("train", ())]:
        bar.set(points[-1]["step"], f"loss {points[-1]['train']['loss']:.4f}")
