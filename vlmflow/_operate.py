"""The commands for schedules and experiments: `serve`, `deploy`, `sweep` and `compare`."""

import sys
from contextlib import suppress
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
from vlmflow import _display as display
from vlmflow._options import ConfigFile, StoreFolder, open_store
from vlmflow._output import Json, Output
from vlmflow._reports import Report
from vlmflow._terminal import show_line
from vlmflow.deployments.definitions import Deployment, deployments
from vlmflow.deployments.listen import Listen
from vlmflow.deployments.services import Services
from vlmflow.tasks.compute.standby import standing_by
from vlmflow.tasks.reporting import comparison
from vlmflow.tasks.runs.allowed import allow, require_existing
from vlmflow.tasks.services import addresses
from vlmflow.tasks.services.prefect_server import find_server, prefect_server, require_server

Configs = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[CONFIG]...", help="Configs to register, with their schedules."),
]


def serve(
    configs: Configs = None,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="Prefect's port.")
    ] = addresses.PREFECT_PORT,
    mlflow_port: Annotated[
        int, typer.Option(min=1, max=65535, help="MLflow's port.")
    ] = addresses.MLFLOW_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    is_open: Annotated[
        bool, typer.Option("--open", help="Let anyone who reaches --host in, with no password.")
    ] = False,
    allowed: Annotated[
        list[str] | None,
        typer.Option(
            "--allow",
            metavar="PATH|URL",
            help="A file or folder of metrics and rewards, or a server, that forms may name.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start the Prefect UI, a worker and the MLflow UI, until interrupted."""
    listen = Listen(host, port, mlflow_port)
    with Services(listen, is_open) as services:
        with Output(as_json, _show_served) as output:
            listen.check()
            require_existing(allowed or ())
            wanted = deployments(configs or ())
            services.start_servers()
            allow(allowed or (), {f"{x.flow}/{x.name}": x.allows for x in wanted})
            links = services.write_sign_in_links()
            output.report = _register(wanted) | {"sign_in": links and str(links)}
            services.start_worker()
        with suppress(KeyboardInterrupt):
            services.supervise()


def deploy(configs: Configs = None, as_json: Json = False) -> None:
    """Register the deployments on a Prefect server that is running already."""
    with Output(as_json, display.show_deployed) as output:
        wanted = deployments(configs or ())
        if not find_server():
            raise InputError(
                "there is no Prefect server to deploy to. Start `vlmflow serve`, or set "
                "PREFECT_API_URL."
            )
        allow(None, {f"{x.flow}/{x.name}": x.allows for x in wanted})
        output.report = _register(wanted)


def sweep(
    config: ConfigFile,
    grid: Annotated[
        list[str],
        typer.Argument(metavar="KEY=a,b,c...", help="Values to try, as in elbo_kto.beta=0.1,0.2."),
    ],
    as_json: Json = False,
) -> None:
    """Run every combination of some settings' values, sharing the precompute, and rank the runs."""
    with Output(as_json, display.show_comparison) as output:
        planned = load_sweep(config, grid)
        for each in planned.configs:
            find_files(each.data)
        with prefect_server() as wait_for_server, standing_by(planned.configs[0]):
            from vlmflow.flows.sweep import sweep as flow

            wait_for_server()
            state = flow(str(config.absolute()), grid, return_state=True)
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


def _show_served(report: Report) -> None:
    display.show_served(report)
    if report["sign_in"] and sys.stdout.isatty():
        show_line(f"\nSign in with these links:\n{Path(report['sign_in']).read_text()}")
    elif report["sign_in"]:
        show_line(f"\nSign in with the links in {report['sign_in']}")


def _register(wanted: list[Deployment]) -> Report:
    require_server()
    from vlmflow.deployments.register import register

    return {
        "prefect": addresses.prefect_ui(),
        "mlflow": addresses.mlflow_ui(addresses.tracking_uri()),
        "deployments": register(wanted),
    }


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
