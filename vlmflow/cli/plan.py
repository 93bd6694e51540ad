"""`vlmflow plan`: what a run would read, reuse, compute and need."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import filesize
from rich.text import Text

from vlmcore.config.loading import load_config
from vlmcore.config.run import Config
from vlmcore.data.sources import Files, find_files
from vlmcore.errors import InputError
from vlmcore.store.files import size_of
from vlmcore.store.root import Store
from vlmcore.store.runs import GATE
from vlmflow.cli.display import count_rows, show_left_out
from vlmflow.cli.machine import Machine, show_machine
from vlmflow.cli.options import ConfigFile, Overrides
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.cli.terminal import coloured, out, printable, show_line, show_table
from vlmflow.tasks.services.progress import progress

if TYPE_CHECKING:
    from vlmcore.steps.recipe import Recipe

_TRAINING = (
    "{method}: {trainable_parameters:,} of {parameters:,} parameters",
    "{steps:,} steps on {rows:,} rows: {epochs:.3g} epochs in batches of {global_batch}, at a rate "
    "of {learning_rate:g}",
    "tokens a row: {lengths[min]:,} to {lengths[max]:,}, median {lengths[median]:,}, 95% within "
    "{lengths[p95]:,}",
)
_REFERENCES = {"fields": "JSON", "correct": "short", "iou": "boxes", "rouge_l": "long"}
_CHARACTERS_SHOWN = 600
_LAYOUTS_SHOWN = 20


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    row: Annotated[
        str | None,
        typer.Option(metavar="[FILE:]N", help="Show this row in full, as the model reads it."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="CARD", help="Plan for such cards, as in H100. Fetches no weights."),
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=2**16, help="How many of them, on all nodes.")
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(metavar="GIB", min=1, max=2**20, help="Of each such node.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a config and its data, and show what a run would reuse, compute and need."""
    with Output(as_json, partial(_show, in_full=row is not None)) as output:
        loaded = load_config(config, overrides or ())
        if gpu is None and (count or host_memory):
            raise InputError("--count and --host-memory need --gpu")
        machine = None if gpu is None else Machine.named(loaded, gpu, count, host_memory)
        output.report = make_plan(loaded, row, machine)


def make_plan(config: Config, row: str | None = None, machine: Machine | None = None) -> Report:
    files: Files = {}
    absent = None
    try:
        files = find_files(config.data)
    except InputError as error:
        if not machine or row:
            raise
        absent = str(error)
    wanted = None if row is None else find_row(row, files)
    from vlmcore.hardware import find_hardware
    from vlmcore.models.families.registry import family_of
    from vlmcore.models.source import without_weights
    from vlmcore.steps.contest import terms_of
    from vlmcore.steps.opening import open_recipe
    from vlmcore.steps.pipeline import as_far_as_stored
    from vlmcore.steps.planning import free_bytes, plan_steps, plan_without_rows

    with Store(config.store.folder) as store, without_weights() if machine else nullcontext():
        recipe = open_recipe(machine.config_for(config) if machine else config, store)
        hardware = machine.hardware if machine else find_hardware(config.compute)
        if not absent:
            with progress("prepare", "row") as bar:
                recipe = as_far_as_stored(recipe, files, bar.advance)
        found = {"data_not_read": absent} if absent else _check_rows(recipe, wanted)
        steps = (plan_without_rows if absent else plan_steps)(recipe, hardware)
        if steps[-1]["name"] == GATE:
            steps[-1]["warnings"] = terms_of(recipe).warnings
        routes = [
            (source, family_of(source).route)
            for own in (*recipe.stages.values(), recipe)
            for source in own.language_models
            if not source.stands_for
        ]
        return {
            "recipe": config.recipe,
            "model": str(recipe.source.folder),
            "dtype": recipe.dtype,
            "devices": str(hardware),
            "paths": [
                {"model_type": source.model_type, "quantize": source.settings.get("quantize")}
                | {"fast": route.is_fast, "runs_in": str(route), "why": route.why}
                for source, route in routes
            ],
            **found,
            **_metric(recipe),
            "steps": steps,
            "disk_bytes": sum(step["disk_bytes"] for step in steps),
            "night_bytes": sum(step.get("kept_bytes", 0) for step in steps)
            + sum(map(size_of, {rows.folder for rows in recipe.prepared.values()})),
            "runs_kept": config.store.keep,
            "disk_free_bytes": free_bytes(store),
        } | ({"machine": machine.report(recipe, steps)} if machine else {})


def _metric(recipe: "Recipe[Any]") -> Report:
    if not (suited := recipe.suited_metric):
        return {}
    why = f"the references are {_REFERENCES[suited]}"
    if suited == "rouge_l" and recipe.loss_name:
        return {"metric": recipe.loss_name, "metric_why": f"{why}, with rouge_l beside it"}
    return {"metric": suited, "metric_why": why}


def _check_rows(recipe: "Recipe[Any]", wanted: Any) -> Report:
    from vlmcore.data.prepare import report, require_usable

    parts = [x for own in (*recipe.stages.values(), recipe) for x in (own.retainer, own) if x]
    for own in parts:
        with own.naming_it():
            require_usable(own.prepared, own.config.data)
            own.check_rows()
    others = {own.prefix[:-1]: report(own.prepared) for own in parts[:-1]}
    found: Report = report(recipe.prepared) | {"other_rows": others}
    previews = previews_of(recipe, [wanted] if wanted else found["layouts"])
    return found | {"preview": previews[0]["parts"], "previews": previews}


def _show(report: Report, in_full: bool) -> None:
    show_line(f"{report['recipe']} on {report['devices']}, in {report['dtype']}", "bold")
    for path in report["paths"]:
        model = " in ".join(filter(None, (path["model_type"], path["quantize"])))
        name = "fast" if path["fast"] else "general"
        show_line(f"{model} takes the {name} path: {path['runs_in']}")
        for why in path["why"]:
            show_line(f"  {why}", "yellow")
    rows = [(s["name"], coloured(s["action"]), _plan_details(s, report)) for s in report["steps"]]
    show_table(None, rows)
    if why := report.get("metric_why"):
        show_line(
            f"The verdict is by {report['metric']}, since {why}. evaluate.metric sets another."
        )
    for step in report["steps"]:
        for warning in step.get("warnings", ()):
            show_line(f"{step['name']}: {warning}", "yellow")
        if step["action"] != "reuse" and step.get("host_why"):
            show_line(f"{step['name']}: {step['host_why']}. `run` will refuse.", "red")
    if "machine" not in report:
        needed, free = (filesize.decimal(report[x]) for x in ("disk_bytes", "disk_free_bytes"))
        fits = report["disk_bytes"] <= report["disk_free_bytes"]
        verdict = "" if fits else ". It does not fit, so `run` will refuse"
        show_line(f"Disk: {needed} more, of {free} free{verdict}.")
    if report["steps"][-1]["name"] == GATE:
        kept, night = report["runs_kept"], filesize.decimal(report["night_bytes"])
        bound = f"store.keep leaves {kept} runs" if kept else "store.keep would bound that"
        show_line(f"Each run on changed rows leaves {night} of rows and weights, and {bound}.")
    if absent := report.get("data_not_read"):
        sized = "So this is for rows of data.max_length tokens, and counts no table."
        show_line(f"{absent.rstrip('.')}. {sized}", "yellow")
    else:
        show_left_out(report)
        show_previews(report["previews"], in_full)
    if "machine" in report:
        show_machine(report["machine"])


def _plan_details(step: Report, report: Report) -> str:
    details = [step["why"]]
    if step["name"] == "prepare":
        details.insert(0, count_rows(report))
    if step.get("rows_computed"):
        details.insert(
            0,
            f"{step['rows_computed']:,} rows in {step['shards']:,} shards "
            f"({filesize.decimal(step['disk_bytes'])}), {step['rows_reused']:,} reused",
        )
    if most := step.get("most_disk_bytes"):
        details.insert(0, f"at most {filesize.decimal(most)}")
    if "steps" in step:
        details[:0] = [line.format(**step, **step["training"]) for line in _TRAINING]
    if "compute" in step and step["action"] != "reuse":
        compute = step["compute"]
        checkpointing = "on" if compute["activation_checkpointing"] else "off"
        details += [
            f"the strategy {step['compute_why']}",
            f"{compute['pack_tokens']:,} tokens a pass",
            f"activation checkpointing {checkpointing}",
        ]
    return "\n".join(details)


def find_row(text: str, files: Files) -> Report:
    """The `file` and `row` that `--row` names. A number alone is of the first training file."""
    names = [file.name for split in files.values() for file in split]
    name, _, number = text.rpartition(":")
    if not number.strip().isdecimal() or len(number) > 18 or not int(number):
        raise InputError(f"--row: give a number from 1, or a file and one, as in {names[0]}:17")
    if name and name not in names:
        raise InputError(f"--row: {name} is none of the data files: {', '.join(names[:20])}")
    return {"file": name or names[0], "row": int(number)}


def previews_of(recipe: "Recipe[Any]", places: list[Report]) -> list[Report]:
    """For each `file` and `row`, its runs of text as `parts`, or why it was `rejected`."""
    return [place | found for place in places[:_LAYOUTS_SHOWN] for found in _at(recipe, place)]


def _at(recipe: "Recipe[Any]", place: Report) -> list[Report]:
    file, row = place["file"], place["row"]
    for prepared in recipe.prepared.values():
        if len(examples := prepared.examples.from_row(file, row)):
            runs = map(recipe.preview, examples)
            return [{"parts": [{"text": t, "target": x} for t, x in own if t]} for own in runs]
    for prepared in recipe.prepared.values():
        for rejected in prepared.rejected():
            if (rejected["file"], rejected["row"]) == (file, row):
                return [{"parts": [], "rejected": rejected["reason"]}]
    limit = ", within data.limit" * bool(recipe.config.data.limit)
    raise InputError(f"--row: {file} has no row {row}{limit}")


def show_previews(previews: list[Report], in_full: bool) -> None:
    what = "The row" if in_full else "The first row of each layout,"
    show_line(f"\n{what} as the model reads it. Targets are between ⟦ and ⟧.", "bold")
    for preview in previews:
        layout = f" ({preview['layout']}: {preview['rows']:,} rows)" if "layout" in preview else ""
        show_line(f"\n{preview['file']} row {preview['row']}{layout}", "bold")
        if "rejected" in preview:
            show_line(f"Rejected: {preview['rejected']}", "yellow")
        else:
            out.print(Text.assemble(*(_run(p, in_full) for p in preview["parts"])), soft_wrap=True)


def _run(part: Report, in_full: bool) -> Text:
    text, half = printable(part["text"]), _CHARACTERS_SHOWN // 2
    if len(text) > _CHARACTERS_SHOWN and not in_full:
        text = f"{text[:half]} … {text[-half:]}"
    return Text(f"⟦{text}⟧", "green") if part["target"] else Text(text)
