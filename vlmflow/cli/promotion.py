"""`vlmflow promote` and `rollback`."""

import logging
from typing import Annotated

import typer

from vlmcore.config.loading import recorded_config
from vlmcore.errors import describe
from vlmcore.store.champions import CHAMPION, Title
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmflow.cli import display
from vlmflow.cli.options import StoreFolder, open_store
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report, run_report
from vlmflow.tasks.compute.copies import on_one_copy
from vlmflow.tasks.compute.fork_server import fork_server
from vlmflow.tasks.reporting import publishing
from vlmflow.tasks.runs.mirroring import send_title
from vlmflow.tasks.services.prefect_server import prefect_server

log = logging.getLogger(__name__)


def promote(
    run: Annotated[str, typer.Argument(help="A run, NAME@latest or a pin.")],
    force: Annotated[bool, typer.Option("--force", help="Whatever its scores are.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Put a run through the gate, or past it, to become NAME@champion."""
    with Output(as_json, display.show_promotion) as output, open_store(store) as opened:
        output.store = opened
        if force:
            output.report = _moved(opened, publishing.force(opened, run))
            return
        record = Names(opened).find(run)
        config = recorded_config(record.config, origin=record.run)

        def through_the_gate() -> str:
            with prefect_server() as wait_for_server, fork_server(config):
                from vlmflow.flows.promotion import promote as flow

                wait_for_server()
                flow(record.run, False, str(opened.root))
            return record.run

        output.report = run_report(opened, on_one_copy(opened, config.compute, through_the_gate))


def rollback(
    name: Annotated[str, typer.Argument(help="The name, as in NAME@champion.")],
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Go back to the champion before. The gate will not promote the rejected model again."""
    with Output(as_json, display.show_promotion) as output, open_store(store) as opened:
        output.report = _moved(opened, publishing.roll_back(opened, name))


def _moved(store: Store, title: Title) -> Report:
    """This needs no Prefect server. The name's page is left to `serve`, or to the next run."""
    from vlmflow.tasks.reporting.registry import register_champions

    try:
        register_champions(store, title.name)
    except Exception as error:  # whatever MLflow does, the title has moved
        log.warning(publishing.REGISTRY_LAGS, title.name, describe(error))
    send_title(store, title.name)
    last = title.history[-1]
    promotion = {"promoted": last.action != "rolled back", "champion": last.run}
    promotion |= {"reason": last.reason}
    return run_report(store, f"{title.name}@{CHAMPION}") | {"promotion": promotion}
