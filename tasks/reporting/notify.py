"""Telling a Prefect notification block that a run has failed, or has made a worse model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.runtime import flow_run

from vlmcore.errors import InputError, describe
from vlmflow.tasks.services.addresses import flow_run_link

log = logging.getLogger(__name__)


@contextmanager
def notifying(block: str | None) -> Iterator[None]:
    """A block that does not exist is refused now, and not found out at the failure."""
    if block:
        _load(block)
    try:
        yield
    except Exception as error:
        run = getattr(error, "run", None) or flow_run.flow_name
        notify(block, run, describe(error), flow_run.id)
        raise


def notify(block: str | None, run: str, cause: str, flow_run_id: str, what: str = "failed") -> None:
    if not block:
        return
    try:
        body = f"{cause}\n{flow_run_link(flow_run_id)}"
        _load(block).notify(body, subject=f"vlmflow: {run} {what}")  # type: ignore[unused-coroutine]
    except Exception as error:  # the run's own failure matters more
        log.warning("%s could not be told: %s", block, type(error).__name__)


def _load(name: str) -> NotificationBlock:
    try:
        block = Block.load(name)
    except ValueError:
        raise InputError(
            f"notify: Prefect has no block {name}. Add it under Blocks in its UI."
        ) from None
    if not isinstance(block, NotificationBlock):
        raise InputError(f"notify: {name} is not a notification block")
    return block
