"""Finishing a run from its record, or re-running one of its tasks alone."""

from prefect import State, flow
from prefect.states import Completed

from vlmcore.config.store import store_folder
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmflow.flows.launch import ending, leave_untouched
from vlmflow.tasks.executor import carry_out
from vlmflow.tasks.reporting.flow_monitor import FlowMonitor
from vlmflow.tasks.reporting.notify import notifying
from vlmflow.tasks.reporting.page import RETRY
from vlmflow.tasks.runs.inputs import replayable
from vlmflow.tasks.runs.repeats import is_whole
from vlmflow.tasks.runs.run import Run


@flow(name=RETRY, persist_result=False, validate_parameters=False)
def retry(
    run: str, task: str | None = None, overrides: list[str] | None = None, store: str | None = None
) -> str | State:
    opened = Store(store_folder(store))
    record, task = Names(opened).find(run.strip()), (task or "").strip() or None
    with notifying(record.config.get("notify")), opened:
        if record.is_finished and record.mlflow_run:
            replayable(opened, record.run, task, overrides or [])  # which checks them
            if is_whole(record, opened):
                return leave_untouched(record, opened)
        replayed = Run.replay(opened, record.run, task, overrides or [])
        name = carry_out(replayed, FlowMonitor())
        if left := replayed.record.error:
            return Completed(name="Unfinished", message=f"{task} is done, but {left}.", data=name)
        return ending(replayed.record)
