"""Fails a step that has stopped making progress, after finding out where each process is."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vlmcore.errors import RunError
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.services.background import Repeated
from vlmflow.tasks.services.progress import Bar
from vlmflow.tasks.services.stacks import child_stacks

STACKS = "stacks.txt"
_INTERRUPT = signal.SIGVTALRM  # a signal that no library here uses


class Watchdog:
    """Start it in the main thread, where it raises `failure`."""

    def __init__(self, record: RunRecord, minutes: float | None, logs: Path) -> None:
        self._record, self._minutes, self._logs = record, minutes, logs
        self._checks = Repeated("watching for a stall", 1, self._check)
        self._last_seen: object = None
        self._since = clock()
        self._ask: Callable[[Path], str] = child_stacks
        self.failure: RunError | None = None

    def start(self) -> None:
        (self._logs / STACKS).unlink(missing_ok=True)
        if self._minutes:
            signal.signal(_INTERRUPT, self._raise)
            self._checks.start()

    def stop(self) -> None:
        if self._minutes:
            signal.signal(_INTERRUPT, signal.SIG_IGN)
        self._checks.stop()

    @contextmanager
    def asking(self, ask: Callable[[Path], str]) -> Iterator[None]:
        """For a step whose processes are not under this one."""
        self._ask = ask
        try:
            yield
        finally:
            self._ask = child_stacks

    def _check(self) -> None:
        assert self._minutes
        # A step that waits for a device or in a queue is not `running`.
        step = next((step.name for step in self._record.steps if step.state == "running"), None)
        seen = (step, (bar := Bar.current) and bar.moved)
        if step is None or seen != self._last_seen:
            self._last_seen, self._since = seen, clock()
        elif clock() - self._since > 60 * self._minutes and not self.failure:
            self.failure = RunError(
                f"{step} made no progress for {self._minutes:g} minutes. The stack traces are in "
                f"{self._logs / STACKS}. If it is only slow, retry with a higher "
                "compute.stall_minutes."
            )
            self._save_stacks()
        if self.failure:  # at every check, since a library may swallow it once
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _raise(self, *_: object) -> None:
        if self.failure:
            raise self.failure

    def _save_stacks(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        with (self._logs / STACKS).open("w", buffering=1) as stacks:
            stacks.write(f"{self._ask(self._logs)}The flow's own process\n")
            faulthandler.dump_traceback(stacks)


def clock() -> float:
    """In seconds. A test puts it forward by the number in the file that this variable names."""
    path = os.environ.get("VLMFLOW_TEST_CLOCK")
    return time.monotonic() + (float(Path(path).read_text() or 0) if path else 0)
