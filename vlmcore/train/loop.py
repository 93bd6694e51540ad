"""The training loop. Each rank runs it, from the newest whole checkpoint to the last step."""

import logging
import math
import resource
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from vlmcore.config.compute import Compute
from vlmcore.data.examples import origin
from vlmcore.errors import RunError
from vlmcore.hashing import seed_from
from vlmcore.models.base import Model
from vlmcore.models.loading.deferred import overwrite
from vlmcore.models.tuning import trainable
from vlmcore.store.checkpoints import WEIGHTS, Checkpoint
from vlmcore.store.rungs import Rung
from vlmcore.train.best import Best
from vlmcore.train.engine import Engine
from vlmcore.train.job import TrainJob
from vlmcore.train.lines import CurveLines
from vlmcore.train.native import FullySharded, Replicated
from vlmcore.train.objective import OptimizerStep
from vlmcore.train.saving import Saver, find_checkpoint
from vlmcore.train.steps import StepBuilder

log = logging.getLogger(__name__)


def engine_class(strategy: str) -> type[Engine]:
    if strategy in ("zero2", "zero3"):
        from vlmcore.train import zero  # DeepSpeed takes seconds to import

        return zero.Zero2 if strategy == "zero2" else zero.Zero3
    return FullySharded if strategy == "fsdp" else Replicated


class Trainer:
    """`compute` has no `auto` left. With several ranks, their process group must exist."""

    def __init__(
        self, job: TrainJob, compute: Compute, device: torch.device, prune: bool = True
    ) -> None:
        self.job, self.schedule = job, job.schedule
        resumed = find_checkpoint(job)
        model, self.tuning = job.tuned()
        if model.route.why:
            log.info("the model runs in %s: %s", model.route, "; ".join(model.route.why))
        job.batches.begin(job, model)
        model.feature_writer = job.features.writer() if job.features else None
        if resumed:
            _load_weights(model, resumed)
        model.set_up(compute, device)
        model.start_training(job.objective.dropout)
        self.engine = engine_class(compute.strategy)(model, job.settings, compute, device)
        self._saving = Saver(job, self.engine, prune, resumed.step if resumed else 0)
        self.builder = StepBuilder(
            job.objective,
            int(compute.pack_tokens),
            model.padded,
            self.engine.rank,
            self.engine.ranks,
            int(compute.loader_workers),
        )
        self._lines = CurveLines(job.name, self.schedule)
        self.step = self.skipped = self.skipped_in_a_row = 0
        self.best = Best(figure) if (figure := job.settings.chooses_by) else None
        self._allocate_optimizer_state()
        if resumed:
            self._resume(resumed)

    @property
    def is_finished(self) -> bool:
        patience = self.job.settings.patience
        has_given_up = bool(self.best and patience and self.best.misses >= patience)
        return self.step == self.schedule.steps or has_given_up or self.job.batches.has_ended

    def train(self, until: int | None = None, should_stop: Callable[[], bool] = bool) -> None:
        """Once `should_stop` holds on any rank, the step is saved and is the last."""
        settings, schedule = self.job.settings, self.schedule
        last = self.step if self.is_finished else until or schedule.steps
        numbers = range(self.step + 1, last + 1)
        started = time.perf_counter()
        try:
            for step in self.job.batches.steps(self.job, self.engine, self.builder, numbers):
                self._take(step, started)
                if (writer := self.engine.model.feature_writer) and schedule.is_due(
                    self.step, "epoch"
                ):
                    writer.flush()
                is_last_chance = self.best and self.is_finished
                if is_last_chance or schedule.is_due(self.step, settings.eval_every):
                    self._note_evaluation(self._evaluate(self.job, decides=bool(self.best)))
                stop = self.engine.max(int(should_stop())) or self.is_finished
                # If these steps go on to stop the run, a resume must take them again.
                is_due = (
                    schedule.is_due(self.step, settings.save_every) and not self.skipped_in_a_row
                )
                if stop or is_due or (self.best and self.best.step == self.step):
                    self._save()
                if stop and self.step < schedule.steps:
                    break
                started = time.perf_counter()
        finally:
            self._finish_writing()

    def judge(self, rung: Rung) -> None:
        """Score the validation rows, and save. That changes nothing that training goes on with."""
        figures = self._evaluate(replace(self.job, held_out=self.job.validation), decides=True)
        if self._saving.saved_step != self.step:
            self._save()
        # A noted rung needs its checkpoint, and the sweep's other runs read the same images.
        self._finish_writing()
        if self.engine.rank == 0:
            rung.note(figures)

    def _finish_writing(self) -> None:
        self._saving.wait()
        if writer := self.engine.model.feature_writer:
            writer.finish()

    def _take(self, step: OptimizerStep, started: float) -> None:
        engine, settings, arrived = self.engine, self.job.settings, time.perf_counter()
        factor = self.schedule.rate_factor(step.number)
        metrics = step.figures | self._update(step, factor)
        self.step = step.number
        rows = [] if math.isfinite(engine.grad_norm) else list(map(origin, step.examples))
        self.skipped += bool(rows)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if rows else 0
        peak = engine.max(_peak_bytes(engine.device))
        tokens = sum(example["tokens"] for example in step.examples) * self.job.objective.pieces
        metrics |= {
            "grad_norm": engine.grad_norm,
            "learning_rate": settings.rate * factor,
            "tokens_per_second": tokens / (time.perf_counter() - started),
            "peak_memory_gib": peak / 2**30,
            "skipped_steps": self.skipped,
        }
        busy = time.perf_counter() - arrived + step.sampling_seconds
        entry = {"train": _finite(metrics), "busy_seconds": busy}
        rare = {"skipped_rows": rows, "samples": step.samples}
        rare |= {"ends_the_batches": self.job.batches.has_ended}
        self._record(entry | {name: value for name, value in rare.items() if value})
        if self.skipped_in_a_row >= settings.max_skipped_steps:
            raise RunError(
                f"the loss or gradient was not finite in {self.skipped_in_a_row} "
                f"step{'s in a row' * (self.skipped_in_a_row > 1)}. Step {self.step} held "
                f"{', '.join(rows[:8])}. Try a lower train.learning_rate."
            )

    def _update(self, step: OptimizerStep, rate_factor: float) -> dict[str, float]:
        """A step that is not finite is tried again, since a device's fault may pass."""
        retaining, kept = self.job.retaining, OptimizerStep(step.number, [], [])
        if retaining:
            builder = replace(self.builder, objective=retaining.objective)
            kept = builder.build(step.number, retaining.rows_of(step.number))
        for _ in range(2):
            # Seeding each step makes dropout resume exactly, with no generator state to save.
            torch.manual_seed(seed_from(self.job.seed, step.number, self.engine.rank))
            self.engine.begin_step(len(kept.packs) + len(step.packs), rate_factor)
            metrics = retaining.train(self.engine, kept) if retaining else {}
            metrics |= self.job.objective.train(self.engine, step)
            if math.isfinite(self.engine.grad_norm):
                break
            log.warning("step %d was not finite", step.number)
        return metrics

    def _evaluate(self, job: TrainJob, decides: bool) -> dict[str, float]:
        """Tried again like a step. A device's fault must not choose a step or a sweep's run."""
        for _ in range(2):
            self._finish_writing()  # loader processes are forked, and a writer might hold a lock
            figures = job.batches.evaluate(job, self.engine, self.builder)
            if figures == _finite(figures):
                return figures
            log.warning("the evaluation after step %d was not finite", self.step)
        if decides:
            raise RunError(
                f"the validation rows' scores were not finite after step {self.step}. "
                "Try a lower train.learning_rate."
            )
        return figures

    def _note_evaluation(self, metrics: dict[str, float]) -> None:
        entry: dict[str, Any] = {"eval": _finite(metrics), "held_out": self.job.held_out_key}
        if self.best:
            self.best = self.best.after(self.step, metrics)
            entry["best"] = asdict(self.best)
        self._record(entry)

    def _record(self, entry: dict[str, Any]) -> None:
        if self.engine.rank == 0:
            self.job.curves.append(entry := {"step": self.step, "time": time.time(), **entry})
            if line := self._lines.of(entry):
                log.info("%s", line, extra={"for_page": True})  # the run prints its own

    def _save(self) -> None:
        job, best = self.job, self.best
        fields: dict[str, Any] = {"base": job.source.model_dump(mode="json"), "dtype": job.dtype}
        fields |= {"generation": job.generation, **asdict(self.tuning)}
        fields |= {"skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}
        if best:
            fields |= {"best": asdict(best), "is_last": self.is_finished}
        if job.batches.state:
            fields |= {"batches": job.batches.state, "is_last": self.is_finished}
        self._saving.save(self.step, best.step if best else 0, self.is_finished, fields)

    def _allocate_optimizer_state(self) -> None:
        """Through an empty step at rate 0, so that there is always state to save or fill in."""
        self._update(self.builder.build(0, ()), rate_factor=0.0)
        self.engine.restore_update_count(0)

    def _resume(self, checkpoint: Checkpoint) -> None:
        self.step, self.skipped, self.skipped_in_a_row = (
            checkpoint.manifest[name] for name in ("step", "skipped", "skipped_in_a_row")
        )
        self.best = self.best and Best(**checkpoint.manifest["best"])
        self.job.batches.state = checkpoint.manifest.get("batches", {})
        log.info("resuming after step %d", self.step)
        if not math.isfinite(self.engine.grad_norm):  # so there is no state to fill in
            raise RunError(
                f"the model of step {self.step} is not finite even with no rows. Try another "
                "device, or a lower train.learning_rate."
            )
        for kind in (WEIGHTS, *self.engine.moments):
            self.engine.restore(kind, checkpoint.deferred(kind))
        self.engine.restore_update_count(self.step - self.skipped)


def _load_weights(model: Model, checkpoint: Checkpoint) -> None:
    """Into the model itself. The float32 masters follow once they exist."""
    weights = trainable(model)
    overwrite(model, {weights[name]: tensor for name, tensor in checkpoint.deferred().items()})


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
