"""The `promote` step. If another run takes the title meanwhile, the contest is held again."""

import logging
from contextlib import nullcontext
from functools import partial

from vlmcore.evaluation.promotion import Decision
from vlmcore.steps.contest import Contest, IncomparableError
from vlmcore.steps.pins import Subrecipe
from vlmcore.store.champions import Champions
from vlmcore.store.runs import StepRecord
from vlmflow.tasks.launchers.placing import holding_devices
from vlmflow.tasks.precompute import fill_all_tables
from vlmflow.tasks.reporting.publishing import enter_decision
from vlmflow.tasks.runs.mirroring import recall_title
from vlmflow.tasks.runs.run import Run

log = logging.getLogger(__name__)


def promote(run: Run, name: str) -> None:
    record = run.record
    with run.step(name) as step:
        while not record.promotion:
            recall_title(run.recipe.config, run.store, at_the_gate=True)
            contest = Contest(run.recipe, record, Champions(run.store).read(record.title))
            foregone = contest.foregone() or _score(run, step, contest)
            # An export is checked in this process, on the first device.
            with holding_devices(run, step) if run.recipe.config.promote.export else nullcontext():
                run.monitor.task(name, partial(_decide, run, contest, foregone))
        log.info("%s", record.promotion["reason"])


def _score(run: Run, step: StepRecord, contest: Contest) -> Decision | None:
    try:
        _pin(run, contest.parts())
    except IncomparableError as error:
        return Decision(reason=f"It could not be scored, since {error}.", held_back=True)
    fill_all_tables(run, step)
    step.state = "running"
    return None


def _decide(run: Run, contest: Contest, foregone: Decision | None) -> None:
    decision = foregone or contest.decide(run.recipe.contest)
    if entered := enter_decision(run.store, run.record, decision, contest.title):
        run.record.promotion = entered.model_dump(mode="json")
        _pin(run, {})


def _pin(run: Run, parts: dict[str, Subrecipe]) -> None:
    """Workers and retries build the recipe from the record."""
    pins = run.recipe.pins.model_copy(update={"contest": parts})
    run.record.pins = pins.model_dump(mode="json")
    run.reload_recipe()
    run.save()
