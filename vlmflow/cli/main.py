"""The `vlmflow` command. Exit status: 0 done, 1 the run failed, 2 bad config or input."""

import atexit
import gc
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from vlmcore.lifeline import OWNER_VARIABLE, exit_with_owner
from vlmflow.cli.answering import evaluate, predict
from vlmflow.cli.chair import chair
from vlmflow.cli.compare import compare, sweep
from vlmflow.cli.doctor import doctor
from vlmflow.cli.export import ExportCommand, export
from vlmflow.cli.generate import generate
from vlmflow.cli.plan import plan
from vlmflow.cli.promotion import promote, rollback
from vlmflow.cli.run import demo, retry, run, status
from vlmflow.cli.serve import deploy, serve
from vlmflow.cli.store import pin, store_app, unpin
from vlmflow.tasks.services.environment import configure
from vlmflow.tasks.services.progress import log_to_console

app = typer.Typer(
    help="Post-train vision-language and diffusion language models. Start with `vlmflow demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(store_app, name="store")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"vlmflow {version('vlmflow')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show it.")
    ] = False,
) -> None:
    pass


for command in (
    *(run, plan, doctor, status, retry, demo, generate, export, predict, evaluate),
    *(serve, deploy, sweep, compare, promote, rollback, pin, unpin, chair),
):
    app.command(cls=ExportCommand if command is export else None)(command)


def main() -> None:
    configure()
    log_to_console()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    for stop in (signal.SIGINT, signal.SIGTERM):  # a shell's `&` leaves SIGINT ignored
        signal.signal(stop, signal.default_int_handler)
    if OWNER_VARIABLE in os.environ:  # the Python API started this process
        exit_with_owner()
    atexit.register(gc.freeze)  # collecting what torch and Prefect imported would take seconds
    app(prog_name="vlmflow")
