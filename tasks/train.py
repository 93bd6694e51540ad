"""A training step. Its task starts the nodes, and follows their curves in the store."""

import logging
import math
import os
from contextlib import suppress
from functools import partial
from typing import Any

from vlmcore.errors import RunError
from vlmcore.hashing import digest
from vlmcore.models.export.folder import LONGEST_ANSWER, answer_limit, write_generation_config
from vlmcore.steps.train import Train
from vlmcore.store.files import refresh_listing
from vlmcore.store.journal import Entry
from vlmcore.store.rungs import Rung
from vlmcore.store.runs import STOPPED, StepRecord
from vlmcore.train.job import TrainJob
from vlmcore.train.lines import CurveLines
from vlmflow.tasks.compute.ranks import RANK_LOST
from vlmflow.tasks.launchers.launcher import Launcher
from vlmflow.tasks.launchers.placing import holding, holding_devices, launched
from vlmflow.tasks.reporting.plots import main_figure
from vlmflow.tasks.runs.allowed import FROM_A_FORM
from vlmflow.tasks.runs.run import Paused, Run
from vlmflow.tasks.services.progress import Bar, progress

log = logging.getLogger(__name__)


def train(run: Run, name: str) -> None:
    with run.step(name) as step:
        run.monitor.task(name, partial(_train, run, step))
        if step.state == "failed":  # without an exception, so it has paused at a rung
            raise Paused


def rung_of(job: TrainJob, share: float | None) -> Rung | None:
    """Where `share` of its steps are done, if that is before its end."""
    if share is None or job.given or not job.validation:
        return None
    step = math.ceil(share * job.schedule.steps)
    return job.rung(step) if step < job.schedule.steps else None


def write_decoding(run: Run, stage: Train) -> None:
    if not (job := stage.job()).given:
        limit = LONGEST_ANSWER if stage.recipe.prefix else answer_limit(run.record)
        write_generation_config(job.source, job.model_folder, limit)


def _train(run: Run, step: StepRecord) -> None:
    stage = run.recipe.step(step.name, Train)
    job = stage.job()
    step.keys = {"model": job.entry.key, "rows": job.entry.description["rows"]}
    step.keys["objective"] = digest(job.objective.settings)
    step.keys |= {"held_out": job.held_out_key} if job.held_out else {}
    step.planned_steps, step.saved_after = job.schedule.steps, None
    is_last = step.name in [own.name for own in run.recipe.steps_of(Train)[-1:]]
    rung = rung_of(job, run.share) if is_last else None
    lease = run.store.lease(f"training/{job.entry.key}")
    with holding(lease, run, step, "another run that is training the same model"):
        if not job.given:
            step.curves = str(job.curves.path)
            job.mend()
            run.mirror.follow(step.name, job.entry, job.settings.keep_checkpoints)
        if reused := job.is_finished():
            log.info("%s: this model is stored", step.name)
        elif not (rung and rung.is_reached()):
            with (
                holding_devices(run, step),
                launched(run, step, model=job.entry.folder, rung=rung) as launcher,
            ):
                _Following(launcher, job).until_trained()
        if is_trained := not rung or job.is_finished():
            write_decoding(run, stage)
    entries = job.curves.read()
    if points := [entry["train"] for entry in entries if "train" in entry]:
        step.first, step.last = points[0], points[-1]
    if not is_trained:
        step.saved_after = max(entry["step"] for entry in entries)
        step.state = "failed"
        step.error = f"{STOPPED} after step {step.saved_after:,} of {job.schedule.steps:,}"
        return
    if chosen := [entry for entry in entries if entry.get("best", {}).get("step")]:
        best = {name: chosen[-1]["best"][name] for name in ("figure", "step", "value")}
        step.best = best | {"last_step": chosen[-1]["step"]}
    run.record_results(step.name, stage.results())
    step.samples = _samples_in(entries) or step.samples
    step.output, step.state = str(job.model_folder), "reused" if reused else "completed"
    # A retry may stop early. An earlier stage's model does not go with the record's settings.
    if is_last or not (run.record.made or stage.recipe.prefix):
        run.record.model = step.output


def _samples_in(entries: list[Entry]) -> list[dict[str, Any]]:
    return [sample for entry in entries for sample in entry.get("samples", ())]


class _Following:
    def __init__(self, launcher: Launcher, job: TrainJob) -> None:
        self._launcher, self._job = launcher, job
        self._curves, self._lines = job.curves, CurveLines(launcher.step.name, job.schedule)
        # The ranks rewrite the file as they start, and it is then read again.
        self._earlier = {entry["time"] for entry in self._curves.read_new()}

    def until_trained(self) -> None:
        launcher, job = self._launcher, self._job
        with progress(launcher.step.name, "step", job.schedule.steps) as bar:
            try:
                while not launcher.has_ended():
                    self._show(bar)
            except BaseException as error:
                if (
                    not isinstance(error, Exception)
                    and bar.done
                    and launcher.step.state == "running"
                ):
                    self._save_before_leaving()
                raise
            self._show(bar)
        refresh_listing(job.checkpoints.folder)
        if not (job.is_finished() or (launcher.workload.spec.rung and launcher.workload.is_done())):
            cause, path = (
                launcher.cause() or RANK_LOST,
                launcher.training_log() or launcher.workload.log("job"),
            )
            raise RunError(f"{launcher.step.name} failed: {cause.rstrip('.')}. The log is {path}")

    def _save_before_leaving(self) -> None:
        can_interrupt = not os.environ.get(FROM_A_FORM)
        log.warning(
            "saving a checkpoint%s", ". Interrupt again to leave without it." * can_interrupt
        )
        with suppress(RunError, OSError):  # the interruption is the cause to give
            self._launcher.workload.request("save")
            while not self._launcher.has_ended():
                pass
            refresh_listing(self._job.checkpoints.folder)
            for saved in self._job.checkpoints.all()[-1:]:
                self._launcher.step.saved_after = saved.step
                log.warning("%s: saved after step %d", self._job.name, saved.step)

    def _show(self, bar: Bar) -> None:
        step, schedule = self._launcher.step, self._job.schedule
        for chosen in self._launcher.attempt.training.read() if self._launcher.attempt else ():
            if (resumed := chosen.get("resumed_from")) and resumed > (step.resumed_from or 0):
                step.resumed_from = resumed
                self._launcher.run.save()
                log.info("%s: resuming after step %d", step.name, resumed)
            step.memory = chosen.get("memory", step.memory)
            if step.compute != chosen.get("compute", step.compute):
                step.compute = chosen["compute"]
                self._launcher.run.save()
                rows = len(self._job.examples)
                log.info(
                    "%s: %d steps on %d rows. %s", step.name, schedule.steps, rows, chosen["why"]
                )
        entries = self._curves.read_new()
        for entry in entries:
            self._warn_of(entry)
            if entry["time"] not in self._earlier and (line := self._lines.of(entry)):
                log.info("%s", line)
        if _samples_in(entries):
            step.samples = _samples_in(self._curves.read())
        if points := [entry for entry in entries if "loss" in entry.get("train", ())]:
            figure = main_figure(last := points[-1]["train"])
            bar.set(points[-1]["step"], f"{figure} {last[figure]:.4f}")
        with suppress(FileNotFoundError):  # samples and rewards come between steps
            bar.note_activity((self._job.entry.folder / "shards").stat().st_mtime_ns)

    def _warn_of(self, entry: Entry) -> None:
        if rows := entry.get("skipped_rows"):
            log.warning("step %d was not finite and is skipped: %s", entry["step"], ", ".join(rows))
