"""Finishing a run from its record, or re-running one of its tasks alone."""

from pathlib import Path

from prefect import flow

from flows.registry import FLOWS
from tasks.precompute import retry_task
from tasks.run import Run


@flow(name="retry", persist_result=False)
def retry(store: str, run: str, task: str | None = None, overrides: list[str] | None = None) -> str:
    with Run.replay(Path(store), run, task, overrides or []) as replayed:
        if task:
            retry_task(replayed)
        else:
            FLOWS[replayed.recipe.config.recipe].graph(replayed)
    return run
