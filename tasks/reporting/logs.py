"""A flow run's log in the Prefect UI."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.logging import get_run_logger

from vlmcore.errors import VlmflowError
from vlmflow.tasks.services.progress import LOGGERS


class _ToPrefect(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._logger = get_run_logger()  # now, since other threads do not know the run

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.log(record.levelno, "%s", record.getMessage())


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], VlmflowError):
        record.exc_info = None  # its message says all that a user needs
        return "unexpected exception" not in str(record.msg)
    return True


def _unless_routine(record: logging.LogRecord) -> bool:
    """The graph shows each task's state. A line for each of 5,000 shards would bury the rest."""
    return not record.getMessage().startswith("Finished in state")


def _as_a_cancel(record: logging.LogRecord) -> bool:
    """Prefect takes the signal of its own Cancel for a crash."""
    if re.match(
        r"Crash detected! Execution was (aborted by an? \w+ signal|cancelled)", record.getMessage()
    ):
        record.msg, record.args = "Cancelled. What was done is stored.", ()
        record.levelno, record.levelname = logging.INFO, "INFO"
    return True


def tidy_prefects_logs() -> None:
    """Before a flow starts, since its settings may be refused at once."""
    for name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_without_traceback)
        logging.getLogger(name).addFilter(_as_a_cancel)
    logging.getLogger("prefect.task_runs").addFilter(_unless_routine)


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    handler, loggers = _ToPrefect(), [logging.getLogger(name) for name in LOGGERS]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
