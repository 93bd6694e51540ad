"""`vlmflow plan`: what a run would read, reuse, compute and need."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import filesize

from vlmcore.config.loading import load_config
from vlmcore.config.run import Config
from vlmcore.data.sources import Files, find_files
from vlmcore.errors import InputError
from vlmcore.store.root import Store
from vlmflow._data_display import count_rows, show_left_out
from vlmflow._machine import Machine, show_machine
from vlmflow._options import ConfigFile, Overrides
from vlmflow._output import Json, Output
from vlmflow._previews import find_row, previews_of, show_previews
from vlmflow._reports import Report
from vlmflow._terminal import coloured, show_line, show_table
from vlmflow.tasks.reporting.progress import progress

if TYPE_CHECKING:
    from vlmcore.recipes.base import Recipe

_TRAINING = (
    "{method}: {trainable_parameters:,} of {parameters:,} parameters",
    "{steps:,} steps on {rows:,} rows: {epochs:.3g} epochs in batches of {global_batch}, at a rate "
    "of {learning_rate:g}",
    "tokens a row: {lengths[min]:,} to {lengths[max]:,}, median {lengths[median]:,}, 95% within "
    "{lengths[p95]:,}",
)
_REFERENCES = {"fields": "JSON", "correct": "short", "iou": "boxes", "rouge_l": "long"}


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
    from vlmcore.models.families import family_of
    from vlmcore.models.source import without_weights
    from vlmcore.recipes.opening import open_recipe
    from vlmcore.recipes.planning import free_bytes, plan_steps, plan_without_rows

    with Store(config.store.folder) as store, without_weights() if machine else nullcontext():
        recipe = open_recipe(machine.config_for(config) if machine else config, store)
        hardware = machine.hardware if machine else find_hardware(config.compute)
        found = {"data_not_read": absent} if absent else _read_rows(recipe, files, wanted)
        steps = (plan_without_rows if absent else plan_steps)(recipe, hardware)
        routes = [(source, family_of(source).route) for source in recipe.language_models]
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
            "disk_free_bytes": free_bytes(store),
        } | ({"machine": machine.report(recipe, steps)} if machine else {})


def _metric(recipe: "Recipe[Any]") -> Report:
    if not (suited := recipe.suited_metric):
        return {}
    why = f"the references are {_REFERENCES[suited]}"
    if suited == "rouge_l" and recipe.loss_name:
        return {"metric": recipe.loss_name, "metric_why": f"{why}, with rouge_l beside it"}
    return {"metric": suited, "metric_why": why}


def _read_rows(recipe: "Recipe[Any]", files: Files, wanted: Any) -> Report:
    from vlmcore.data.prepare import report, require_usable

    data = recipe.config.data
    with progress("prepare", "row") as bar:
        recipe.prepare(files, bar.advance)
    require_usable(recipe.prepared, data)
    recipe.check_rows()
    found = report(recipe.prepared)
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
