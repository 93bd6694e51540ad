"""A grid of runs, one after another. They share a store, and so each table is computed once."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import State, flow
from prefect.states import Completed, Failed

from vlmcore.config.grid import load_sweep
from vlmcore.config.run import Config
from vlmcore.errors import VlmflowError, describe
from vlmcore.store.leftovers import remove_leftovers
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.flows.recipes import start_resolved
from vlmflow.tasks.halving import going_on, require_halvable, shares_of, standing_of
from vlmflow.tasks.reporting.logs import logging_to_prefect
from vlmflow.tasks.reporting.sweep_page import draw_sweep
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.repeats import unchanged_since

Outcome = dict[str, Any]

log = logging.getLogger(__name__)


@flow(name="sweep", persist_result=False, validate_parameters=False)
def sweep(path: str, grid: list[str], halving: bool = False) -> State[dict[str, Any]]:
    planned = load_sweep(Path(path.strip()).expanduser(), grid)
    configs, outcomes = planned.configs, dict[str | None, Outcome]()
    for config in configs if halving else ():
        require_halvable(config)
    for share in [*(shares_of(len(configs)) if halving else ()), None]:
        for number, config in enumerate(configs, 1):
            _say(f"{number} of {len(configs)}: {config.name}")
            outcomes[config.name] = _run(config, share)
            draw_sweep(planned, [outcome["run"] for outcome in outcomes.values() if outcome["run"]])
        sound = [config for config in configs if not outcomes[config.name]["error"]]
        configs = _best(sound, outcomes, share) if share and sound else []
    result = {"sweep": planned.name, "runs": [*outcomes.values()]}
    if failed := [outcome for outcome in outcomes.values() if outcome["error"]]:
        cause = f"{len(failed)} of {len(outcomes)} runs failed. The first: {failed[0]['error']}"
        return Failed(message=cause, data=result)
    return Completed(data=result)


def _run(config: Config, share: float | None) -> Outcome:
    """One run's failure does not stop the others."""
    try:
        with (inputs := replace(RunInputs.of(config), share=share)).recipe.store as store:
            if not (done := unchanged_since(inputs)):
                return {"run": start_resolved(inputs), "error": None}
    except VlmflowError as error:
        return {"run": error.run, "error": describe(error)}
    remove_leftovers(store, done.entries)
    return {"run": done.run, "error": None}


def _best(configs: list[Config], outcomes: dict[str | None, Outcome], share: float) -> list[Config]:
    with Store(configs[0].store.folder) as store:
        records = [Runs(store).load(outcomes[config.name]["run"]) for config in configs]
        standings = [standing_of(record, store, share) for record in records]
    kept = going_on(standings)
    for record, own, goes_on in zip(records, standings, kept, strict=True):
        if own:
            value = "unknown" if own.value is None else f"{own.value:.4g}"
            fate = "goes on" if goes_on else "stops"
            _say(f"{record.run} {fate}: its validation {own.figure} is {value}")
    return [config for config, goes_on in zip(configs, kept, strict=True) if goes_on]


def _say(line: str) -> None:
    """In the terminal and on the sweep's page, which is to get none of its runs' own lines."""
    with logging_to_prefect():
        log.info("%s", line)
