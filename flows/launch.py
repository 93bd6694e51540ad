"""What every flow that starts a run does around the recipe's steps."""

import logging
from contextlib import nullcontext
from contextvars import ContextVar

from prefect import State
from prefect.context import FlowRunContext
from prefect.runtime import flow_run
from prefect.states import Completed

from vlmcore.config.run import Config
from vlmcore.evaluation.promotion import Decision
from vlmcore.store.leftovers import remove_leftovers
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.tasks.executor import carry_out
from vlmflow.tasks.reporting.flow_monitor import FlowMonitor
from vlmflow.tasks.reporting.logs import logging_to_prefect
from vlmflow.tasks.reporting.notify import notify, notifying
from vlmflow.tasks.reporting.page import Page, name_page
from vlmflow.tasks.reporting.publishing import publishing
from vlmflow.tasks.reporting.reconcile import reconcile_all
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.mirroring import send_title
from vlmflow.tasks.runs.receipts import write_receipt
from vlmflow.tasks.runs.repeats import is_whole, settings_lease, unchanged_since
from vlmflow.tasks.runs.run import Run

# A flow's parameters are plain settings, so what its caller has opened reaches it this way.
resolved_inputs: ContextVar[RunInputs | None] = ContextVar("resolved_inputs", default=None)

log = logging.getLogger(__name__)


def launch(config: Config, until: str | None) -> str | State:
    """Returns the run's name, or the state of one that had nothing to do or was held back."""
    scheduled = is_scheduled()
    with Store(config.store.folder) as store:
        for record in Runs(store).all() if flow_run.run_count > 1 else ():  # Prefect's own Retry
            is_own = flow_run.id in (record.flow_run, *record.earlier_flow_runs)
            if is_own and is_whole(record, store):
                return leave_untouched(record, store)
    with notifying(config.notify), settings_lease(config, alone=scheduled) as lease:
        if not lease.acquire_unless_kept() and scheduled:
            return Completed(name="Skipped", message="A run of these settings is still going.")
        inputs = resolved_inputs.get() or RunInputs.of(config, until)
        with inputs.recipe.store:
            if scheduled and (latest := unchanged_since(inputs)):
                return leave_untouched(
                    latest, inputs.recipe.store, f"Nothing is new since {latest.run}."
                )
            carry_out(run := Run.start(inputs), FlowMonitor())
            write_receipt(run.record, run.store, inputs.surroundings)
            return ending(run.record)


def ending(record: RunRecord) -> str | State:
    """Of a run that raised nothing."""
    if record.outcome == "stopped":
        return Completed(name="Stopped", message=f"{record.error}.".capitalize(), data=record.run)
    if not (record.promotion and (decision := Decision(**record.promotion)).held_back):
        return record.run
    if decision.shows_harm:
        block = record.config.get("notify")
        notify(block, record.run, decision.reason, flow_run.id, "was held back")
    return Completed(name="HeldBack", message=decision.reason, data=record.run)


def leave_untouched(record: RunRecord, store: Store, why: str = "") -> State:
    """This page gets the name and the summary of a finished run. MLflow gets only what it lacks."""
    message = why or f"{record.run} is finished, so there is nothing to do."
    with logging_to_prefect():
        log.info("%s", message)
        name_page(record.run)
        if record.prefect_url:
            log.info("Its own page: %s", record.prefect_url, extra={"for_page": True})
        Page(store, record, nullcontext(), only=flow_run.id).draw()
    if record.promotion:
        with publishing(store, record.title):
            log.debug("the champion's folder and version are made again, if they are gone")
        send_title(store, record.title)
    reconcile_all()
    store.close()  # an entry keeps its drafts while it is in use
    remove_leftovers(store, record.entries)
    return Completed(name="Unchanged", message=message, data=record.run)


def is_scheduled() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.auto_scheduled)
