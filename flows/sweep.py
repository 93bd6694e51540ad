"""A grid of runs, one after another. They share a store, and so each table is computed once."""

from pathlib import Path
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.states import Completed, Failed

from vlmcore.config.grid import load_sweep
from vlmcore.config.run import Config
from vlmcore.errors import VlmflowError, describe
from vlmflow.flows.recipes import start_resolved
from vlmflow.tasks.reporting.sweep_page import draw_sweep
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.repeats import unchanged_since


@flow(name="sweep", persist_result=False, validate_parameters=False)
def sweep(path: str, grid: list[str]) -> State[dict[str, Any]]:
    planned = load_sweep(Path(path.strip()).expanduser(), grid)
    outcomes: list[dict[str, Any]] = []
    for config in planned.configs:
        get_run_logger().info("%d of %d: %s", len(outcomes) + 1, len(planned.configs), config.name)
        outcomes.append(_run(config))
        draw_sweep(planned, [outcome["run"] for outcome in outcomes if outcome["run"]])
    result = {"sweep": planned.name, "runs": outcomes}
    if failed := [outcome for outcome in outcomes if outcome["error"]]:
        cause = f"{len(failed)} of {len(outcomes)} runs failed. The first: {failed[0]['error']}"
        return Failed(message=cause, data=result)
    return Completed(data=result)


def _run(config: Config) -> dict[str, Any]:
    """One run's failure does not stop the others."""
    try:
        with (inputs := RunInputs.of(config)).recipe.store:
            run = done.run if (done := unchanged_since(inputs)) else start_resolved(inputs)
    except VlmflowError as error:
        return {"run": error.run, "error": describe(error)}
    return {"run": run, "error": None}
