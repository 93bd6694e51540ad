"""A person's two commands: putting a run through the gate or past it, and rolling back."""

from prefect import State, flow
from prefect.states import Completed

from vlmcore.config.store import store_folder
from vlmcore.store.champions import CHAMPION, Title
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmflow.flows.launch import ending
from vlmflow.tasks.executor import carry_out
from vlmflow.tasks.reporting import publishing
from vlmflow.tasks.reporting.flow_monitor import FlowMonitor
from vlmflow.tasks.reporting.page import name_page
from vlmflow.tasks.reporting.reconcile import reconcile_all
from vlmflow.tasks.runs.mirroring import send_title
from vlmflow.tasks.runs.run import Run


@flow(name="promote", persist_result=False, validate_parameters=False)
def promote(run: str, force: bool = False, store: str | None = None) -> str | State:
    with Store(store_folder(store)) as opened:
        if force:
            return _moved("Forced", opened, publishing.force(opened, run.strip()))
        replayed = Run.put_forward(opened, Names(opened).find(run.strip()).run)
        carry_out(replayed, FlowMonitor())
        return ending(replayed.record)


@flow(name="rollback", persist_result=False, validate_parameters=False)
def rollback(name: str, store: str | None = None) -> State:
    with Store(store_folder(store)) as opened:
        return _moved("RolledBack", opened, publishing.roll_back(opened, name))


def _moved(state: str, store: Store, title: Title) -> State:
    assert title.champion
    name_page(title.champion.run)
    reconcile_all()
    send_title(store, title.name)
    return Completed(name=state, message=f"{title.name}@{CHAMPION} is {title.champion.run}.")
