"""A run in progress: its record, its lease, and the state of each step."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from threading import RLock
from typing import Any, Self, TypeVar

from vlmcore.config.loading import recorded_config
from vlmcore.errors import DamagedError, InputError, RunError, VlmflowError, describe, disk_remedy
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.hardware import find_hardware
from vlmcore.steps.gate import gate_of
from vlmcore.steps.opening import recipe_of
from vlmcore.steps.recipe import Recipe
from vlmcore.store.files import staged
from vlmcore.store.garbage import drop_optimizer_state, keep_newest
from vlmcore.store.leases import Lease
from vlmcore.store.leftovers import remove_leftovers
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, GATE, INTERRUPTED, RunRecord, Runs, StepRecord
from vlmflow.tasks.compute.preemption import Preemption
from vlmflow.tasks.compute.slurm import require_slurm
from vlmflow.tasks.runs.allowed import require_allowed
from vlmflow.tasks.runs.failures import name_failed_rows
from vlmflow.tasks.runs.inputs import Files, RunInputs, replayable
from vlmflow.tasks.runs.mirroring import Mirroring, recall_run
from vlmflow.tasks.runs.watchdog import Watchdog

T = TypeVar("T")
ShowShard = Callable[[str, Future[None]], None]


log = logging.getLogger(__name__)


class Monitor:
    """How a run shows itself. This one shows nothing, and a flow's has Prefect and MLflow."""

    def begin(self, run: "Run") -> None:
        """Before the record is first saved."""

    def start(self, run: "Run") -> None:
        """Once the run is under way."""

    def finish(self) -> None:
        """Once the record has its last state."""

    def task(self, name: str, work: Callable[[], T]) -> T:
        """Do a piece of work, as one task after those before it."""
        return work()

    @contextmanager
    def shard_tasks(self, step: str, at_once: int) -> Iterator[ShowShard]:
        """Yields a function that shows a shard as a task until its future has a result."""
        yield lambda _name, _outcome: None


class _Stop(Exception):
    """The steps that were asked for are done."""


class Paused(_Stop):
    """A training has got as far as was asked, and its step says so."""


class Run:
    """Use it as a context manager. It ends `completed` or `failed`."""

    def __init__(self, recipe: Recipe[Any], record: RunRecord, lease: Lease) -> None:
        self.recipe, self.record, self._lease = recipe, record, lease
        self.store, self.runs = recipe.store, Runs(recipe.store)
        self.folder = self.runs.folder(record.run)
        self.files: Files | None = None  # a replay has its rows already
        self.until: str | None = None
        self.share: float | None = None  # of its last training's steps, after which it pauses
        self.only_task: str | None = None
        self.monitor = Monitor()
        self.in_process = False  # whether a step's one device is driven from this very process
        self.lock = RLock()  # the tracker changes the record from a thread
        self.hardware = find_hardware(recipe.config.compute)
        self._was_finished = all(step.state in DONE for step in record.steps)
        require_slurm(recipe.config.compute, self.store.root)
        self.mirror = Mirroring(self.store, recipe.config.store.mirror, record)
        self.preemption = Preemption()
        self.watchdog = Watchdog(record, recipe.config.compute.stall_minutes, self.folder / "logs")

    @classmethod
    def start(cls, inputs: RunInputs) -> Self:
        """A new run. If this very one failed or was killed before, it is continued."""
        recipe, identity = inputs.recipe, inputs.identity
        config, runs = recipe.config, Runs(recipe.store)
        name = runs.new_id(config.name or config.recipe)
        record = RunRecord(run=name, identity=identity, **recipe.record_fields())
        record.started = record.created
        recall_run(config, recipe.store, identity)
        earlier = next((r for r in reversed(runs.all()) if r.identity == identity), None)
        if (
            earlier
            and earlier.state == "failed"
            and not earlier.made
            and (lease := runs.lease(earlier.run)).acquire_unless_kept()
        ):
            record.continue_from(earlier)
            # The mirror may have brought that run only now.
            recipe.pins.session = (earlier.pins or {}).get("session") or recipe.pins.session
            record.pins = recipe.record_fields()["pins"]
        else:
            lease = runs.lease(record.run).acquire()
        run = cls(recipe, record, lease)
        run.files, run.until, run.share = inputs.files, inputs.until, inputs.share
        return run

    @classmethod
    def replay(cls, store: Store, name: str, task: str | None, overrides: Sequence[str]) -> Self:
        record = replayable(store, name, task, overrides)
        if not (lease := Runs(store).lease(name)).acquire_unless_kept():
            raise InputError(f"{name} is still running")
        run = cls(recipe_of(record, store), record, lease)
        run.only_task = task
        return run

    @classmethod
    def put_forward(cls, store: Store, name: str) -> Self:
        """A replay that ends at the gate, whatever that decided before."""
        record = replayable(store, name, None, ())
        require_allowed(recorded_config(record.config, origin=name))
        record.pins = (record.pins or {}) | {"is_put_forward": True, "contest": {}}
        if not gate_of(recipe := recipe_of(record, store)):
            raise InputError(
                f"{name} scored no model of its own on held-out rows, so the gate cannot judge it. "
                "--force promotes a model without."
            )
        if not (lease := Runs(store).lease(name)).acquire_unless_kept():
            raise InputError(f"{name} is still running")
        record.steps = [
            *(step for step in record.steps if step.name != GATE),
            StepRecord(name=GATE),
        ]
        record.promotion = None
        return cls(recipe, record, lease)

    def save(self) -> None:
        with self.lock:
            self.record.entries = sorted({*self.record.entries, *self.store.in_use})
            self.runs.save(self.record)

    def reload_recipe(self) -> None:
        self.recipe = recipe_of(self.record, self.store)

    def record_results(self, name: str, results: Evaluation | None) -> None:
        if results is None:
            return
        paths = [self.folder / name / file for file in results.files]
        for path, content in zip(paths, results.files.values(), strict=True):
            with staged(path) as draft:
                draft.write_bytes(content)
        step = self.record.step(name)
        step.metrics, step.samples = results.metrics, results.samples or None
        step.scores = results.scores
        step.files = list(map(str, paths)) or None
        step.keys |= results.keys

    @contextmanager
    def step(self, name: str) -> Iterator[StepRecord]:
        """A step that ends without an error is `completed`, unless it set another state."""
        step = self.record.step(name)
        step.state, step.error = "running", None
        self.save()
        yield step
        if step.state == "running":
            step.state = "completed"
        self.save()
        if name == self.until:
            raise _Stop

    def __enter__(self) -> Self:
        self.record.state, self.record.error = "running", None
        self._began = time.monotonic()
        self.monitor.begin(self)
        self.save()
        self.mirror.start()
        self.preemption.watch()
        self.monitor.start(self)
        self.watchdog.start()
        log.info("run %s, on %s", self.record.run, self.hardware)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        self.watchdog.stop()
        failure = None if error is None or isinstance(error, _Stop) else self._explain(error)
        with self.preemption, self._lease, self.store:
            with self.lock:
                if failure:
                    self.record.fail(str(failure))
                elif isinstance(error, Paused):
                    self.record.fail(next(filter(None, (x.error for x in self.record.steps))))
                else:
                    self.record.conclude(whole=self.only_task is None)
                if not self._was_finished:
                    self.record.finished = datetime.now(UTC)
                    self.record.seconds = (
                        (self.record.seconds or 0) + time.monotonic() - self._began
                    )
            try:
                self.save()
                name_failed_rows(self.recipe, self.record)
            finally:
                self.monitor.finish()
                interrupted = not isinstance(error, Exception | None)
                self.mirror.finish(hurried=interrupted or self.preemption.received.is_set())
        with suppress(OSError, DamagedError):  # the run's own outcome matters more
            self._tidy()
        if failure and isinstance(error, Exception) and failure is not error:
            raise failure from error
        return failure is None

    def _tidy(self) -> None:
        remove_leftovers(self.store, self.record.entries)
        drop_optimizer_state(self.store, self.record)
        count = self.recipe.config.store.keep
        latest = count and self.runs.latest(self.record.name)
        if count and latest and latest.run == self.record.run:  # an older run's bound is outdated
            for found in keep_newest(self.store, self.record.name, count)["models"]:
                log.info("store.keep: removed the model of %s", found["name"])

    def _explain(self, error: BaseException) -> VlmflowError:
        if self.watchdog.failure:  # whatever else went wrong followed from it
            failure: VlmflowError = self.watchdog.failure
        elif isinstance(error, VlmflowError):
            failure = error
        elif not isinstance(error, Exception):
            failure = RunError(INTERRUPTED)
        elif isinstance(error, OSError) or disk_remedy(error):
            failure = RunError(describe(error))
        else:
            path = self.folder / "traceback.txt"
            path.write_text("".join(traceback.format_exception(error)))
            failure = RunError(f"{describe(error)}. The traceback is in {path}")
        failure.run = self.record.run
        return failure
