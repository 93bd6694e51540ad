"""`vlmflow sweep` and `compare`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vlmcore.config.grid import load_sweep
from vlmcore.config.store import home
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
from vlmcore.hashing import digest
from vlmcore.store.files import staged
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.cli import display
from vlmflow.cli.options import ConfigFile, StoreFolder, open_store
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.tasks.compute.fork_server import fork_server
from vlmflow.tasks.reporting import comparison
from vlmflow.tasks.services.prefect_server import prefect_server


def sweep(
    config: ConfigFile,
    grid: Annotated[
        list[str],
        typer.Argument(metavar="KEY=a,b,c...", help="Values to try, as in elbo_kto.beta=0.1,0.2."),
    ],
    halving: Annotated[
        bool, typer.Option("--halving", help="Stop the worse runs early, by the validation rows.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run every combination of some settings' values, sharing the precompute, and rank the runs."""
    with Output(as_json, display.show_comparison) as output:
        planned = load_sweep(config, grid)
        for each in planned.configs:
            find_files(each.data)
        with prefect_server() as wait_for_server, fork_server(planned.configs[0]):
            from vlmflow.flows.sweep import sweep as flow

            wait_for_server()
            state = flow(str(config.absolute()), grid, halving, return_state=True)
        result: Any = state.result(raise_on_failure=False)
        if isinstance(result, BaseException):  # the sweep itself failed, and not one of its runs
            raise result
        outcomes = result["runs"]
        store = Store(planned.configs[0].store.folder)
        records = [Runs(store).load(outcome["run"]) for outcome in outcomes if outcome["run"]]
        if not records:
            raise InputError(outcomes[0]["error"])
        error = state.message if state.is_failed() else None
        output.report = {"sweep": planned.name, "error": error} | _compare(store, records)
    if error:
        raise typer.Exit(1)


def compare(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Runs, NAME@latest or sweeps.")
    ],
    by: Annotated[
        str | None, typer.Option(metavar="METRIC", help="What to rank by, such as eval/loss.")
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Rank the other way round.")] = False,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Where to write the loss curves, as a PNG.")
    ] = None,
    best: Annotated[
        Literal["lowest", "highest"] | None,
        typer.Option(help="Which is better, for a metric that does not say."),
    ] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Rank runs, with the settings that differ, their metrics, a plot and the MLflow link."""
    with Output(as_json, display.show_comparison) as output:
        opened = open_store(store)
        records = comparison.find_runs(opened, runs)
        output.report = _compare(opened, records, plot, by=by, reverse=reverse, best=best)


def _compare(
    store: Store, records: list[RunRecord], plot: Path | None = None, **ranking: Any
) -> Report:
    report = comparison.compare(store, records, **ranking) | {"plot": None}
    if picture := comparison.comparison_plot(records):
        plot = plot or home() / "plots" / f"{digest(sorted(r.run for r in records))[:8]}.png"
        with staged(plot) as draft:
            draft.write_bytes(picture)
        report["plot"] = str(plot.absolute())
    return report
