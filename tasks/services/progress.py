"""Progress bars with rate and time left, on stderr. In a log file they become lines."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Lock
from typing import ClassVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
LOGGERS = ("vlmcore", "vlmflow")
_SECONDS_BETWEEN_LINES = 15


class Bar:
    """A step's progress, which the watchdog also goes by."""

    current: ClassVar["Bar | None"] = None  # for the run's page and its watchdog

    def __init__(self, display: Progress, name: str, unit: str, total: int | None) -> None:
        self._display, self.name, self._unit, self.total = display, name, unit, total
        self._task = display.add_task(name, total=total, status="starting")
        self._lock = Lock()
        self._first: tuple[float, int] | None = None
        self._printed = 0.0
        self._activity: object = None
        self.done, self.status, self.moved = 0, "starting", time.monotonic()

    def advance(self, count: int) -> None:
        with self._lock:
            self.set(self.done + count)

    def note_activity(self, sign: object) -> None:
        """A new sign counts as progress, though no more is done."""
        if sign != self._activity:
            self._activity, self.moved = sign, time.monotonic()

    def set(self, done: int, note: str = "") -> None:
        now, self.done = time.monotonic(), done
        # The clock starts at the first report, so loading a model does not count as work.
        self._first = self._first or (now, done)
        status = f"{done:,}" + (f"/{self.total:,}" if self.total else "") + f" {self._unit}s"
        if rate := done > self._first[1] and (done - self._first[1]) / (now - self._first[0]):
            status += f", {rate:,.1f}/s" if rate >= 1 else f", {1 / rate:.1f} s/{self._unit}"
            if self.total:
                status += f", {timedelta(seconds=round((self.total - done) / rate))} left"
        status += f", {note}" if note else ""
        self.status, self.moved = status, now
        self._display.update(self._task, completed=done, status=status)
        due = rate and now - self._printed > _SECONDS_BETWEEN_LINES
        if not console.is_terminal and (due or done == self.total):
            self._printed = now
            console.print(f"{self.name}: {status}", soft_wrap=True)


@contextmanager
def progress(name: str, unit: str, total: int | None = None) -> Iterator[Bar]:
    columns = (
        TextColumn("{task.description:<10}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as display:
        Bar.current = Bar(display, name, unit, total)
        try:
            yield Bar.current
        finally:
            Bar.current = None


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "for_page", False):
            return
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.print(record.getMessage(), style=style, soft_wrap=True)


def leave_console() -> None:
    """In a fork of the command, whose log is a file."""
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True


def log_to_console() -> None:
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_ConsoleHandler()], False
        logger.setLevel(logging.INFO)
