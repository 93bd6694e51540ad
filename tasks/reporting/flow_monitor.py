"""A run inside a flow: its Prefect tasks and page, its MLflow run, and its devices' use."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import Any

from httpx import HTTPError
from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, TaskRunFilter
from prefect.events.worker import EventsWorker
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from vlmcore.usage import sample_usage
from vlmflow.tasks.reporting.curve_copies import curve_copies
from vlmflow.tasks.reporting.logs import logging_to_prefect
from vlmflow.tasks.reporting.page import Page, name_page
from vlmflow.tasks.reporting.reconcile import reconcile_all
from vlmflow.tasks.reporting.tracking import Tracker
from vlmflow.tasks.runs.notes import Note
from vlmflow.tasks.runs.run import Monitor, Run, ShowShard, T
from vlmflow.tasks.services.addresses import flow_run_link
from vlmflow.tasks.services.background import Repeated
from vlmflow.tasks.services.deadline import Deadline

_ENDED = ["COMPLETED", "FAILED", "CRASHED"]
_UPSTREAM_LINKS = 50  # enough to draw the graph, and small enough to send with every task

log = logging.getLogger(__name__)


@task(cache_policy=NO_CACHE, persist_result=False)
def _task(work: Callable[[], Any]) -> Any:
    return work()


class FlowMonitor(Monitor):
    """It shows each step as a Prefect task, and sends the results to MLflow."""

    def __init__(self) -> None:
        self._upstream: list[Any] = []  # the tasks that the next one follows
        self._tasks_started = 0
        self._held = ExitStack()

    def begin(self, run: Run) -> None:
        run.record.begin_attempt(flow_run.id, flow_run_link(flow_run.id))
        # Prefect's Retry reuses a page, and starts a new run on it if the inputs have changed.
        for later in run.runs.all() if run.record.earlier_flow_runs else ():
            if later.created > run.record.created:
                run.record.give_up_pages_of(later)

    def start(self, run: Run) -> None:
        self._store, self._run = run.store, run.record.run
        self._gpus = run.hardware.gpus[: run.hardware.count // run.hardware.nodes]
        self._note, self._usage = Note.of(flow_run.id), run.runs.usage_journal(self._run)
        self._samples = count(len(self._usage.read()) + 1)
        tracker = Tracker(run.record, self._usage.path, run.lock, run.save)
        page = Page(run.store, run.record, run.lock)
        self._tracking = Repeated("sending to MLflow", 3, tracker.send)
        # In the flow's context it shares the flow's client. A new one would load every certificate.
        draw = partial(copy_context().run, page.draw)
        self._drawing = Repeated("updating the run's page", 5, draw)
        self._sampling = Repeated("measuring the devices' use", 30, self._sample)
        self._copies = [
            Repeated(f"sending to {copy.name}", 5, copy.send)
            for copy in map(self._held.enter_context, curve_copies(run.record, run.folder))
        ]
        self._held.enter_context(logging_to_prefect())
        name_page(self._run)
        self._held.enter_context(self._note.acquire())
        self._note.write(self._store.root, run=self._run, killed=True)
        for observer in (self._sampling, self._tracking, self._drawing, *self._copies):
            observer.start()

    def task(self, name: str, work: Callable[[], T]) -> T:
        self._tasks_started += 1
        named = _task.with_options(name=name, task_run_name=name)
        self._upstream = [named(work, wait_for=self._upstream, return_state=True)]
        return self._upstream[0].result()

    @contextmanager
    def shard_tasks(self, step: str, at_once: int) -> Iterator[ShowShard]:
        shown = []

        def show(name: str, outcome: Future[None]) -> None:
            self._tasks_started += 1
            named = _task.with_options(name=step, task_run_name=name)
            shown.append(runner.submit(named, {"work": outcome.result}, wait_for=self._upstream))

        with ThreadPoolTaskRunner[Any](max_workers=at_once) as runner:
            try:
                yield show
            finally:
                for future in shown:
                    future.wait()
        self._upstream = shown[-_UPSTREAM_LINKS:] or self._upstream

    def finish(self) -> None:
        with self._held:
            self._sampling.stop()
            is_sent = self._tracking.finish()
            for observer in (self._drawing, *self._copies):
                observer.finish()
            if is_sent:
                self._note.discard()
            else:
                self._note.write(self._store.root, run=self._run, killed=False)
                log.warning(
                    "MLflow lacks part of this run. Once it is back, `vlmflow serve` or the next "
                    "run sends the rest, and so does `vlmflow retry %s`.",
                    self._run,
                )
        if is_sent:
            reconcile_all()
        with suppress(HTTPError):
            self._wait_for_prefect()

    def _wait_for_prefect(self) -> None:
        """Task states travel as events, and a server that stops too soon would lose them."""
        EventsWorker.instance().wait_until_empty()
        this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
        ended = TaskRunFilter.model_validate({"state": {"type": {"any_": _ENDED}}})
        deadline = Deadline(30)
        with get_client(sync_client=True) as client:
            while self._tasks_started and not deadline.passed:
                if client.read_task_runs(
                    flow_run_filter=this_run,
                    task_run_filter=ended,
                    offset=self._tasks_started - 1,
                    limit=1,
                ):
                    return
                time.sleep(0.2)

    def _sample(self) -> None:
        usage = sample_usage(self._gpus)
        self._usage.append({"step": next(self._samples), "time": time.time(), "usage": usage})
