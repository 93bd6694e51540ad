"""`vlmflow run`, `demo`, `retry` and `status`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from vlmcore.config.loading import load_config, recorded_config
from vlmcore.config.run import Config
from vlmcore.data.sources import find_files
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmflow.cli import display
from vlmflow.cli.options import ConfigFile, Overrides, StoreFolder, open_store
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report, run_report, runs_report, unchanged_report
from vlmflow.tasks.compute.copies import on_one_copy
from vlmflow.tasks.compute.fork_server import fork_server
from vlmflow.tasks.runs.receipts import unchanged_run
from vlmflow.tasks.services.prefect_server import prefect_server

DEMOS = Path(__file__).parents[1] / "demos"
_RUNS_LISTED = 30

log = logging.getLogger(__name__)


def run(
    config: ConfigFile,
    overrides: Overrides = None,
    until: Annotated[str | None, typer.Option(metavar="STEP", help="Stop after this step.")] = None,
    as_json: Json = False,
) -> None:
    """Run a config, reusing what is stored."""
    with Output(as_json, display.show_run) as output:
        loaded = load_config(config, overrides or ())
        output.store = Store(loaded.store.folder)
        output.report = run_config(loaded, until)


def status(
    run: Annotated[str | None, typer.Argument(help="Leave it out to list the runs.")] = None,
    every: Annotated[bool, typer.Option("--all", help="List the older runs too.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """List runs, or show one run's steps and each failure's cause."""
    with Output(as_json, display.show_run if run else display.show_runs) as output:
        opened, newest = open_store(store), None if every or as_json else _RUNS_LISTED
        output.report = run_report(opened, run) if run else runs_report(opened, newest)


def retry(
    run: Annotated[str, typer.Argument(help="The run to finish.")],
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(help="Run this task alone, as in bref/0007.")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Finish a failed run, or re-run one task. Only compute and precompute may change."""
    with Output(as_json, display.show_run) as output:
        output.store = open_store(store)
        output.report = _retry_run(output.store, run, task, overrides or ())


def demo(
    recipe: Annotated[str, typer.Argument(help="The recipe to show.")] = "elbo_kto",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """A whole small run on a real pretrained model. It needs no GPU."""
    if "=" in recipe:
        recipe, overrides = "elbo_kto", [recipe, *(overrides or ())]
    if recipe not in (names := sorted(folder.name for folder in DEMOS.iterdir())):
        raise typer.BadParameter(f"the demos are {', '.join(names)}", param_hint="RECIPE")
    run(DEMOS / recipe / "config.yaml", overrides, None, as_json)


def run_config(config: Config, until: str | None) -> Report:
    store = Store(config.store.folder)
    if until is None and (record := unchanged_run(config)):
        log.info("Nothing is new since %s.", record.run)
        return unchanged_report(store, record.run)
    return run_report(store, on_one_copy(store, config.compute, lambda: _run(config, until)))


def _run(config: Config, until: str | None) -> str:
    files = find_files(config.data)
    with prefect_server() as wait_for_server, fork_server(config):
        from vlmflow.flows.recipes import start_resolved
        from vlmflow.tasks.runs.inputs import RunInputs

        inputs = RunInputs.of(config, until, files)  # while the server starts
        wait_for_server()
        return start_resolved(inputs)


def _retry_run(store: Store, run: str, task: str | None, overrides: Sequence[str]) -> Report:
    record = Names(store).find(run)
    run, config = record.run, recorded_config(record.config, overrides, run)
    on_one_copy(store, config.compute, lambda: _retry(store, config, run, task, overrides))
    return run_report(store, run)


def _retry(
    store: Store, config: Config, run: str, task: str | None, overrides: Sequence[str]
) -> str:
    with store, prefect_server() as wait_for_server, fork_server(config):
        from vlmflow.flows.retry import retry as flow
        from vlmflow.tasks.runs.inputs import replayable

        replayable(store, run, task, overrides)
        wait_for_server()
        flow(run, task, list(overrides), str(store.root))
    return run
