"""The commands that look after the store: `store ls`, `verify`, `gc`, `rm`, `pin` and `unpin`."""

import sys
from functools import partial
from typing import Annotated

import typer
from rich import filesize

from vlmcore.store import garbage, upkeep
from vlmcore.store.files import size_of
from vlmcore.store.names import Names
from vlmcore.store.runs import Runs
from vlmflow.cli.display import headline_cells
from vlmflow.cli.options import StoreFolder, open_store
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.cli.terminal import show_line, show_table
from vlmflow.tasks.reporting.results import headline_of

store_app = typer.Typer(help="Show, check and prune the store.", no_args_is_help=True)


@store_app.command("ls")
def list_store(store: StoreFolder = None, as_json: Json = False) -> None:
    """List the prepared data, tables and models."""
    with Output(as_json, _show_entries) as output:
        opened = open_store(store)
        listed, records = upkeep.list_entries(opened), Runs(opened).all()
        makers = {entry: r for r in reversed(records) for entry in garbage.models_of(r)}
        for entry in listed:
            maker = makers.get(f"{entry['kind']}/{entry['key']}")
            entry["made_by"] = maker and {"run": maker.run, **headline_of(maker)}
        output.report = {
            "store": str(opened.root),
            "entries": listed,
            "runs_bytes": size_of(opened.root / "runs"),
        }


@store_app.command()
def verify(
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is damaged.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Check every stored byte and every reference. Without --repair, a fault exits 1."""
    from vlmcore.models.source import require_base

    with Output(as_json, _show_damage) as output, open_store(store) as opened:
        output.report = upkeep.verify(opened, repair, partial(require_base, store=opened))
    if output.report["damaged"] and not repair:
        raise typer.Exit(1)


@store_app.command()
def gc(
    older_than: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="DAYS",
            help="Also remove older runs, except pins, champions, NAME@latest and the longest.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask before finished models are removed.")
    ] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Remove what no run refers to, and what killed processes left behind."""

    def approve(models: list[Report]) -> bool:
        _show_models("These finished models will be removed:", models)
        return yes or not sys.stdin.isatty() or typer.confirm("Remove them?", err=True)

    with Output(as_json, _show_removed) as output:
        output.report = garbage.collect_garbage(open_store(store), older_than, dry_run, approve)


@store_app.command("rm")
def remove_run(
    run: Annotated[str, typer.Argument(help="A run, or NAME@latest.")],
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Only its checkpoints. Its model stays.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Remove one run, and what no other run needs of it."""

    def approve(found: list[Report]) -> bool:
        show_table(None, [(x["path"], filesize.decimal(x["bytes"]), x["why"]) for x in found])
        return yes or not sys.stdin.isatty() or typer.confirm("Remove these?", err=True)

    with Output(as_json, _show_removed) as output:
        output.report = garbage.remove_run(open_store(store), run, checkpoints, dry_run, approve)


def pin(
    run: Annotated[str, typer.Argument(help="A run, or NAME@latest.")],
    name: Annotated[str, typer.Argument(help="Such as v1, for NAME@v1, or charts@v1.")],
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Give a run's model a name that does not move, and keep it from `store gc`."""
    with Output(as_json, lambda found: show_line("{name} is {run}".format(**found))) as output:
        names = Names(open_store(store))
        record = names.find(name := names.pin(run, name))
        output.report = {"name": name, "run": record.run, "model": record.model}


def unpin(
    name: Annotated[str, typer.Argument(help="A pin, such as charts@v1.")],
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Give up a pin, or a champion's title. Its run stays until `store gc` finds it old."""
    with Output(as_json, lambda _: show_line(f"{name} is no longer pinned")) as output:
        Names(open_store(store)).unpin(name)
        output.report = {"name": name}


def _show_entries(report: Report) -> None:
    rows = [
        (
            *(entry["kind"], entry["key"], _name_of(entry), entry["rows"] or ""),
            *(filesize.decimal(entry["bytes"]), len(entry["runs"])),
        )
        for entry in report["entries"]
    ]
    show_table(("kind", "key", "name", "rows", "size", "runs"), rows)
    total = filesize.decimal(report["runs_bytes"] + sum(x["bytes"] for x in report["entries"]))
    records = filesize.decimal(report["runs_bytes"])
    show_line(f"{total} in {report['store']}, of which {records} are the runs' records and logs")


def _name_of(entry: Report) -> str:
    if not entry["made_by"]:
        return ", ".join(entry["names"]) or entry["name"]
    stage = "" if entry["name"] == "train" else f"/{entry['name']}"
    names = ", ".join([entry["made_by"]["run"] + stage, *entry["names"]])
    return f"{names}\n{', '.join(filter(None, headline_cells(entry['made_by'])))}"


def _show_damage(report: Report) -> None:
    for item in report["damaged"]:
        show_line(item["problem"] + (" (removed)" if item["removed"] else ""), "red")
    show_line(f"{report['checked']} checked, {len(report['damaged'])} damaged.")
    if any(not item["removed"] for item in report["damaged"]):
        show_line("`--repair` removes what fails its checksum, and the next run makes it again.")


def _show_removed(report: Report) -> None:
    for item in report["removed"]:
        show_line(f"{item['path']}: {item['why']}")
    for item in report["kept"]:
        show_line(f"{item['run']} stays: {item['why']}")
    if report["dry_run"] and report["models"]:
        _show_models("These finished models would be removed:", report["models"])
    size = filesize.decimal(report["bytes"])
    show_line(f"Would free {size}. Nothing was removed." if report["dry_run"] else f"Freed {size}.")


def _show_models(heading: str, models: list[Report]) -> None:
    show_line(heading, "yellow")
    show_table(None, [(model["name"], filesize.decimal(model["bytes"])) for model in models])
    show_line("`vlmflow pin RUN v1` keeps one.")
