"""`vlmflow predict` and `vlmflow evaluate`. Each builds a config, and runs it like any other."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from vlmcore.config.loading import build_config
from vlmcore.store.root import Store
from vlmflow.cli.display import show_run, show_scores
from vlmflow.cli.options import Model, Overrides, StoreFolder
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.cli.run import run_config

Data = Annotated[
    str, typer.Argument(help="A file, folder, glob or hub data set, such as lmms-lab/ChartQA.")
]


def predict(
    model: Model,
    data: Data,
    out: Annotated[Path, typer.Option(help="A .jsonl, .json, .csv, .tsv or .parquet file.")],
    overrides: Overrides = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write each row again, with the model's answer as `prediction`."""
    with Output(as_json, show_run) as output:
        settings = {"model": {"path": model}, "predict": {"out": str(out)}}
        output.report = _run("predict", settings, data, store, overrides or (), output)
        output.report["out"] = output.report["steps"][-1]["written"]


def evaluate(
    data: Data,
    overrides: Overrides = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="Repeat it to set more against the first. With none, `prediction` counts."
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="Such as relaxed, or file.py:function. By default the references choose."
        ),
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Grades the answers. It may be http://host/v1#NAME."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also score each of its values.")
    ] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Score models on the same rows, with 95% intervals."""
    with Output(as_json, show_scores) as output:
        names = model or []
        own = {"metric": metric, "judge": judge, "by": by, "models": names[1:]}
        settings = {"evaluate": {key: value for key, value in own.items() if value}}
        settings |= {"model": {"path": names[0]}} if names else {}
        run = _run("evaluate", settings, data, store, overrides or (), output)
        scores = _as_typed(run["steps"][-1]["scores"], names)
        run["verdict"] = scores["verdict"]
        output.report = scores | {"run": run["run"], "details": run}


def _run(
    recipe: str,
    settings: dict[str, Any],
    data: str,
    store: Path | None,
    overrides: Sequence[str],
    output: Output,
) -> Report:
    settings = settings | {"recipe": recipe, "data": {"eval": data}}
    settings |= {"store": {"path": str(store)}} if store else {}
    config = build_config(settings, overrides, origin=recipe)
    output.store = Store(config.store.folder)
    return run_config(config, until=None)


def _as_typed(scores: Report, names: Sequence[str]) -> Report:
    """A run's record holds a folder's whole path. This puts back the names that were typed."""
    from vlmcore.evaluation.verdict import verdict

    if "models" not in scores:  # a judge graded no row
        return scores
    for part in (scores, *scores.get("categories", ())):
        for found, name in zip(part["models"], names, strict=False):
            found["model"] = name
        for found, name in zip(part["differences"], names[1:], strict=False):
            found |= {"model": name, "against": names[0]}
    scores["verdict"] = verdict(scores, is_training=False)
    return scores
