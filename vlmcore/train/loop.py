"""The training loop. Each rank runs it, from the newest whole checkpoint to the last step."""

import logging
import math
import resource
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from vlmcore.config.compute import Compute
from vlmcore.data.examples import origin
from vlmcore.errors import RunError
from vlmcore.hashing import seed_from
from vlmcore.models.base import Model
from vlmcore.models.families import family_of
from vlmcore.models.tuning import trainable, tune
from vlmcore.store.checkpoints import MOMENTS, WEIGHTS, Checkpoint
from vlmcore.store.files import TEMPORARY, remove
from vlmcore.train.engine import Engine
from vlmcore.train.job import TrainJob
from vlmcore.train.native import FullySharded, Replicated
from vlmcore.train.objective import Step
from vlmcore.train.steps import StepBuilder

log = logging.getLogger(__name__)


def engine_class(strategy: str) -> type[Engine]:
    if strategy in ("zero2", "zero3"):
        from vlmcore.train import zero  # DeepSpeed takes seconds to import

        return zero.Zero2 if strategy == "zero2" else zero.Zero3
    return FullySharded if strategy == "fsdp" else Replicated


class Trainer:
    """`compute` has no `auto` left. With several ranks, their process group must exist."""

    def __init__(self, job: TrainJob, compute: Compute, device: torch.device) -> None:
        self.job, self.schedule = job, job.schedule
        resumed = self._find_checkpoint()
        model = family_of(job.source).load(job.source, job.dtype)
        job.objective.adapt(model)
        self.tuning = tune(model, job.settings, job.seed)
        _prepare_model(model, compute, job.objective.dropout, resumed)
        self.engine = engine_class(compute.strategy)(model, job.settings, compute, device)
        self.builder = StepBuilder(
            job.objective,
            int(compute.pack_tokens),
            model.padded,
            self.engine.rank,
            self.engine.ranks,
            int(compute.loader_workers),
        )
        self.step = self.skipped = self.skipped_in_a_row = 0
        self._allocate_optimizer_state()
        if resumed:
            self._resume(resumed)

    def train(self, until: int | None = None, should_stop: Callable[[], bool] = bool) -> None:
        """Once `should_stop` holds on any rank, the step is saved and is the last."""
        settings, schedule = self.job.settings, self.schedule
        numbers = range(self.step + 1, (until or schedule.steps) + 1)
        plan = [(number, schedule.rows_of(number)) for number in numbers]
        started = time.perf_counter()
        for step in self.builder.ahead(self.job.examples, plan):
            self._take(step, started)
            if schedule.is_due(self.step, settings.eval_every):
                self._record({"eval": _finite(self._evaluate()), "held_out": self.job.held_out_key})
            stop = self.engine.max(int(should_stop())) or self.step == schedule.steps
            if stop or schedule.is_due(self.step, settings.save_every):
                self._save()
            if stop and self.step < schedule.steps:
                break
            started = time.perf_counter()

    def _take(self, step: Step, started: float) -> None:
        engine, settings = self.engine, self.job.settings
        # Seeding each step makes dropout resume exactly, with no generator state to save.
        torch.manual_seed(seed_from(self.job.seed, step.number, engine.rank))
        factor = self.schedule.rate_factor(step.number)
        engine.begin_step(len(step.packs), factor)
        metrics = self.job.objective.train(engine, step)
        self.step = step.number
        rows = [] if math.isfinite(engine.grad_norm) else list(map(origin, step.examples))
        self.skipped += bool(rows)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if rows else 0
        peak = engine.max(_peak_bytes(engine.device))
        tokens = sum(example["tokens"] for example in step.examples) * self.job.objective.pieces
        metrics |= {
            "grad_norm": engine.grad_norm,
            "learning_rate": settings.learning_rate * factor,
            "tokens_per_second": tokens / (time.perf_counter() - started),
            "peak_memory_gib": peak / 2**30,
            "skipped_steps": self.skipped,
        }
        self._record({"train": _finite(metrics)} | ({"skipped_rows": rows} if rows else {}))
        if self.skipped_in_a_row >= settings.max_skipped_steps:
            raise RunError(
                f"the loss or gradient was not finite in {self.skipped_in_a_row} steps in a row. "
                f"Step {self.step} held {', '.join(rows[:8])}. Try a lower train.learning_rate."
            )

    def _evaluate(self) -> dict[str, float]:
        held_out = self.job.held_out
        assert held_out is not None
        count = math.ceil(len(held_out) / self.job.settings.global_batch)
        plan = [(0, rows) for rows in np.array_split(np.arange(len(held_out)), count)]
        self.engine.model.eval()
        with torch.no_grad():
            metrics = self.job.objective.evaluate(self.engine, self.builder.ahead(held_out, plan))
        self.engine.model.start_training(self.job.objective.dropout)
        return metrics

    def _record(self, entry: dict[str, Any]) -> None:
        if self.engine.rank == 0:
            self.job.curves.append({"step": self.step, "time": time.time(), **entry})

    def _save(self) -> None:
        tensors = {kind: self.engine.state(kind) for kind in (WEIGHTS, *MOMENTS)}
        if self.engine.rank != 0:
            for gathering in tensors.values():
                deque(gathering, maxlen=0)
            return
        self.job.checkpoints.write(
            self.step,
            tensors,
            base=self.job.source.model_dump(mode="json"),
            dtype=self.job.dtype,
            skipped=self.skipped,
            skipped_in_a_row=self.skipped_in_a_row,
            **asdict(self.tuning),
        )
        self.job.checkpoints.prune(self.step, self.job.settings.keep_checkpoints)

    def _find_checkpoint(self) -> Checkpoint | None:
        """Rank 0 chooses, and clears away what a killed run wrote after it."""
        job, chosen = self.job, [0]
        if not dist.is_initialized() or dist.get_rank() == 0:
            job.entry.create()
            for leftover in list(job.entry.folder.rglob(f"{TEMPORARY}*")):
                remove(leftover)
            if found := job.checkpoints.newest_whole(self.schedule.steps):
                chosen[0] = found.manifest["step"]
            job.curves.keep(lambda entry: entry["step"] <= chosen[0])
        if dist.is_initialized():
            dist.broadcast_object_list(chosen)
        return job.checkpoints.at(chosen[0]) if chosen[0] else None

    def _allocate_optimizer_state(self) -> None:
        """Through an empty step at rate 0, so that there is always state to save or fill in."""
        empty = self.builder.build(0, self.job.examples.select(slice(0)))
        self.engine.begin_step(len(empty.packs), 0.0)
        self.job.objective.train(self.engine, empty)
        self.engine.restore_update_count(0)

    def _resume(self, checkpoint: Checkpoint) -> None:
        self.step, self.skipped, self.skipped_in_a_row = (
            checkpoint.manifest[name] for name in ("step", "skipped", "skipped_in_a_row")
        )
        log.info("resuming after step %d", self.step)
        for kind in (WEIGHTS, *MOMENTS):
            self.engine.restore(kind, checkpoint.tensors(kind))
        self.engine.restore_update_count(self.step - self.skipped)


def _prepare_model(
    model: Model, compute: Compute, dropout: bool, resumed: Checkpoint | None
) -> None:
    if resumed:  # into the model itself; the float32 masters follow once they exist
        weights = trainable(model)
        with torch.no_grad():
            for name, tensor in resumed.tensors():
                weights[name].copy_(tensor)
    if compute.activation_checkpointing:
        model.checkpoint_activations()
    if compute.compile:
        model.compile_blocks()
    model.start_training(dropout)


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
