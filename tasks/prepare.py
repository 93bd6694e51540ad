"""The `prepare` step. A pipeline's first checks the rows of every stage."""

import logging
from functools import partial
from typing import Any

from vlmcore.data import prepare as rows
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
from vlmcore.steps.contest import terms_of
from vlmcore.steps.lineage import inherited_rows
from vlmcore.steps.pipeline import with_trained_models
from vlmcore.steps.planning import plan_steps, require_disk, require_host
from vlmcore.steps.recipe import Recipe
from vlmcore.steps.train import Train
from vlmcore.store.runs import GATE
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.services.progress import progress

log = logging.getLogger(__name__)


def prepare(run: Run, name: str) -> None:
    with run.step(name) as step:
        if run.monitor.task(name, partial(_prepare, run, name)):
            step.state = "reused"
        prepared = run.recipe.step(name).recipe.prepared
        step.keys = {split: found.folder.parent.name for split, found in prepared.items()}


def _prepare(run: Run, name: str) -> bool:
    """Returns whether all was stored already. Bad input ends here, before any device is held."""
    stage = run.recipe.step(name).recipe
    if name == run.record.steps[0].name:
        for own in (*run.recipe.stages.values(), run.recipe):
            _read_rows(run, own)
        if run.record.steps[-1].name == GATE and not run.record.promotion:
            run.record.terms = (terms := terms_of(run.recipe)).key
            for warning in terms.warnings:
                log.warning("%s: %s", GATE, warning)
        _require_room(run)
    elif stage.awaited:
        stage = with_trained_models(stage, run.recipe.stages)
        if stage.prefix:
            run.recipe.stages[stage.prefix[:-1]] = stage
        else:
            run.recipe = stage
        _read_rows(run, stage)
        run.reload_recipe()
        _require_room(run)
    return all(found.reused for found in stage.prepared.values())


def _read_rows(run: Run, stage: Recipe[Any]) -> None:
    record, retainer = run.record, stage.retainer
    for split, found in stage.rows_read.items():
        if not found.is_current():
            raise InputError(
                f"the {stage.prefix}{split} rows that {record.run} prepared are damaged, or an "
                "image has changed since. Use `vlmflow run`, which reuses what is stored."
            )
    if not stage.prepared:
        with progress(f"{stage.prefix}prepare", "row") as bar, stage.naming_it():
            files = (None if stage.prefix else run.files) or find_files(stage.config.data)
            stage.prepare(files, bar.advance)
        _note_rows(run, stage)
        if retainer:
            _note_rows(run, retainer)
        if trains := stage.steps_of(Train):
            stage.config = stage.config.resolved(trains[0].scale)
        if trains and not stage.prefix:
            models = stage.source, *stage.pins.models.values()
            record.inherited = inherited_rows(stage.prepared["train"], models, run.store)
        with run.lock:
            fields = run.recipe.record_fields()
            record.config, record.source = fields["config"], fields["source"]
            record.pins, record.prepared = fields["pins"], run.recipe.prepared_folders()
    counts = (record.other_reports[stage.prefix[:-1]] if stage.prefix else record.data_report)[
        "rows"
    ]
    said = "{kept} rows kept, {rejected} rejected, {cut} cut".format(**counts)
    log.info("%sprepare: %s", stage.prefix, said)
    with stage.naming_it():
        stage.check_rows()


def _note_rows(run: Run, recipe: Recipe[Any]) -> None:
    """The report stands also where the rows are refused."""
    report = rows.report(prepared := recipe.prepared)
    if recipe.prefix:
        run.record.other_reports[recipe.prefix[:-1]] = report
    else:
        run.record.data_report = report
    with recipe.naming_it():
        rows.require_usable(prepared, recipe.config.data)
    lengths = {split: found.examples.lengths() for split, found in prepared.items()}
    report |= {"lengths": lengths, "files": rows.newest_files(prepared)}


def _require_room(run: Run) -> None:
    steps = plan_steps(run.recipe, run.hardware)
    wanted = [step["name"] for step in steps].index(run.until) + 1 if run.until else None
    require_disk(steps[:wanted], run.store)
    require_host(steps[:wanted])
    for step in steps[:wanted]:
        if step["action"] == "reuse":
            continue
        if step.get("memory_fits") is False:
            log.warning("%s: %s", step["name"], step["compute_why"])
        for warning in step.get("warnings", ()):
            log.warning("%s: %s", step["name"], warning)
