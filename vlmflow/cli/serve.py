"""`vlmflow serve` and `deploy`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from vlmcore.errors import InputError
from vlmflow.cli import display
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.cli.terminal import show_line
from vlmflow.deployments.definitions import Deployment, deployments
from vlmflow.deployments.listen import Listen
from vlmflow.deployments.services import Services
from vlmflow.tasks.runs.allowed import allow, require_existing
from vlmflow.tasks.services import addresses
from vlmflow.tasks.services.prefect_server import find_server, require_server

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
