"""The `prepare` step."""

import logging
from functools import partial

from vlmcore.data import prepare as rows
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
from vlmcore.steps.contest import terms_of
from vlmcore.steps.lineage import inherited_rows
from vlmcore.steps.planning import plan_steps, require_disk, require_host
from vlmcore.steps.train import Train
from vlmcore.store.runs import GATE
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.services.progress import progress

log = logging.getLogger(__name__)


def prepare(run: Run, name: str) -> None:
    with run.step(name) as step:
        if run.monitor.task(name, partial(_prepare, run)):
            step.state = "reused"
        step.keys = {
            split: found.folder.parent.name for split, found in run.recipe.prepared.items()
        }


def _prepare(run: Run) -> bool:
    """Returns whether all was stored already. Bad input ends here, before any device is held."""
    config, prepared = run.recipe.config, run.recipe.prepared
    for split, found in prepared.items():
        if not found.is_current():
            raise InputError(
                f"the {split} rows that {run.record.run} prepared are damaged, or an image has "
                "changed since. Use `vlmflow run`, which reuses what is stored."
            )
    if not prepared:
        with progress("prepare", "row") as bar:
            prepared = run.recipe.prepare(run.files or find_files(config.data), bar.advance)
        run.record.data_report = rows.report(prepared)
        rows.require_usable(prepared, config.data)
        lengths = {split: found.examples.lengths() for split, found in prepared.items()}
        run.record.data_report |= {"lengths": lengths, "files": rows.newest_files(prepared)}
        if stages := run.recipe.steps_of(Train):
            resolved = config.resolved(stages[0].scale).model_dump(mode="json", exclude={"model"})
            run.record.config = run.record.config | resolved
            models = run.recipe.source, *run.recipe.pins.models.values()
            run.record.inherited = inherited_rows(prepared["train"], models, run.store)
        run.record.prepared = run.recipe.prepared_folders()
    counts = run.record.data_report["rows"]
    log.info("prepare: %(kept)d rows kept, %(rejected)d rejected, %(cut)d cut", counts)
    run.recipe.check_rows()
    if run.record.steps[-1].name == GATE and not run.record.promotion:
        run.record.terms = (terms := terms_of(run.recipe)).key
        for warning in terms.warnings:
            log.warning("%s: %s", GATE, warning)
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
    return all(found.reused for found in prepared.values())
