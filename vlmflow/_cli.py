"""The `vlmflow` command. Exit status: 0 done, 1 the run failed, 2 bad config or input."""

import atexit
import gc
import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlmcore.config.loading import load_config
from vlmcore.lifeline import OWNER_VARIABLE, exit_with_owner
from vlmcore.store.root import Store
from vlmflow import _commands as commands
from vlmflow import _display as display
from vlmflow._answering import evaluate, predict
from vlmflow._chair import chair
from vlmflow._doctor import doctor
from vlmflow._operate import compare, deploy, serve, sweep
from vlmflow._options import ConfigFile, Model, Overrides, StoreFolder, open_store
from vlmflow._output import Json, Output
from vlmflow._plan import plan
from vlmflow._reports import run_report, runs_report
from vlmflow._store import pin, store_app, unpin
from vlmflow.tasks.reporting.progress import log_to_console
from vlmflow.tasks.services.environment import configure

DEMOS = Path(__file__).with_name("demos")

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


@app.command()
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
        output.report = commands.run(loaded, until)


app.command()(plan)
app.command()(doctor)


@app.command()
def status(
    run: Annotated[str | None, typer.Argument(help="Leave it out to list all runs.")] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """List runs, or show one run's steps and each failure's cause."""
    with Output(as_json, display.show_run if run else display.show_runs) as output:
        output.report = (
            run_report(open_store(store), run) if run else runs_report(open_store(store))
        )


@app.command()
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
        output.report = commands.retry(output.store, run, task, overrides or ())


@app.command()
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


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's turn.")],
    overrides: Overrides = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image to ask about. Repeat it for more.")
    ] = None,
    video: Annotated[
        list[Path] | None, typer.Option(help="A video to ask about. Repeat it for more.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=100, help="0 is greedy.")] = 0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32, help="For the same sample again.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="By default the answer runs to its end, up to 4,096.")
    ] = None,
    block: Annotated[int, typer.Option(min=1, help="Masked models: tokens in a block.")] = 32,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Masked models: passes. By default one a token.")
    ] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Try a model on one prompt."""
    with Output(as_json, display.show_text) as output:
        output.report = commands.generate(
            *(open_store(store), model, overrides or ()),
            temperature=temperature,
            seed=seed,
            prompt=prompt,
            system=system,
            images=image or (),
            videos=video or (),
            max_new_tokens=max_new_tokens,
            block=block,
            steps=steps,
        )


@app.command()
def export(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], typer.Option(help="auto keeps the scored weights.")
    ] = "auto",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for PEFT.")
    ] = False,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also push it to the hub, privately.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Push it for all to see.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a model, and its card, as a folder that needs nothing of vlmflow."""
    with Output(as_json, display.show_export) as output:
        output.report = commands.export(
            open_store(store), model, folder, overrides or (), dtype, adapter, push, public
        )


for command in (predict, evaluate, serve, deploy, sweep, compare, pin, unpin, chair):
    app.command()(command)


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
