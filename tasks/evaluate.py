"""The `evaluate` step. Its per-row results are tables too, so they are sharded and reused."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from tasks.precompute import fill_tables
from tasks.run import Run


def evaluate(run: Run) -> None:
    with run.step("evaluate") as step:
        if run.recipe.held_out(step.name):
            fill_tables(run, step)
            _summarise(run, wait_for=run.upstream)


@task(name="results", task_run_name="results", cache_policy=NO_CACHE, persist_result=False)
def _summarise(run: Run) -> None:
    run.tasks_started += 1
    evaluation, step = run.recipe.evaluation(), run.record.step("evaluate")
    step.metrics, step.samples = evaluation.metrics, evaluation.samples or None
