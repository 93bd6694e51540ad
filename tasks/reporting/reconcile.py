"""Brings Prefect and MLflow up to date on runs whose process could not."""

import logging
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from vlmcore.errors import VlmflowError, describe
from vlmcore.store.champions import Champions
from vlmcore.store.root import Store
from vlmcore.store.runs import KILLED, RunRecord, Runs
from vlmflow.tasks.reporting.notify import notify
from vlmflow.tasks.reporting.page import Page, draw_champion
from vlmflow.tasks.reporting.publishing import REGISTRY_LAGS, catch_up
from vlmflow.tasks.reporting.registry import register_champions
from vlmflow.tasks.reporting.tracking import Tracker
from vlmflow.tasks.runs.notes import Note, abandoned_notes
from vlmflow.tasks.services.processes import begin_child

log = logging.getLogger(__name__)


def reconcile_all() -> bool:
    """Returns whether nothing is left."""
    reconciled = True
    for note in abandoned_notes():
        try:
            _reconcile(note)
            note.discard()
        except Exception as error:
            log.debug("%s stays: %s", note.path, describe(error))
            reconciled = False
    return reconciled


def _reconcile(note: Note) -> None:
    content, flow_run = note.read(), note.path.name
    store = Store(Path(content["store"]))
    if "champion" in content:
        with store:
            _publish(store, content["champion"])
        return
    runs = Runs(store)
    try:
        record = runs.load(content["run"])
    except VlmflowError:  # the run has been removed
        return
    is_latest = record.flow_run == flow_run and record.state != "running"
    if content["killed"]:
        with suppress(ObjectNotFound):  # another Prefect server has it
            _mark_crashed(flow_run)
            if is_latest:
                Page(store, record, nullcontext()).draw()
        if is_latest and record.error == KILLED:
            notify(record.config.get("notify"), record.run, KILLED, flow_run)
        note.write(store.root, run=record.run, killed=False)
    if is_latest:  # a later attempt sends everything itself
        usage = runs.usage_journal(record.run).path
        Tracker(record, usage, nullcontext(), lambda: _save_unless_resumed(runs, record)).send()


def _publish(store: Store, name: str) -> None:
    if name not in Champions(store).names():
        return
    catch_up(store, name)
    try:
        register_champions(store, name)
    except Exception as error:
        log.warning(REGISTRY_LAGS, name, describe(error))
        raise
    finally:
        draw_champion(store, name)


def _mark_crashed(flow_run: str) -> None:
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(flow_run)).state
        if state and state.is_running():
            client.set_flow_run_state(flow_run, Crashed(message=KILLED.capitalize()), force=True)


def _save_unless_resumed(runs: Runs, record: RunRecord) -> None:
    with runs.lease(record.run) as lease:
        if lease.try_acquire() and runs.load(record.run).flow_run == record.flow_run:
            runs.save(record)


if __name__ == "__main__":
    begin_child()
    while (began := time.monotonic()) and not reconcile_all():
        time.sleep(5 + min(600, 2 * (time.monotonic() - began)))  # a model's upload may be long
