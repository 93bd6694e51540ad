"""The `evaluate` step. Its per-row results are tables too, so they are sharded and reused."""

from functools import partial

from vlmcore.steps.evaluate import EvalStep
from vlmcore.steps.train import Train
from vlmcore.store.runs import StepRecord
from vlmflow.tasks.precompute import fill_all_tables
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.train import write_decoding


def evaluate(run: Run, name: str) -> None:
    with run.step(name) as step:
        fill_all_tables(run, step)
        if "eval" in run.recipe.step(name).recipe.prepared:
            state, step.state = step.state, "running"  # a failure from here on is this step's
            run.monitor.task("results", partial(_conclude, run, step))
            step.state = state


def _conclude(run: Run, step: StepRecord) -> None:
    trials = run.recipe.step(step.name, EvalStep)
    if written := trials.deliver():
        step.written = str(written)
    run.record_results(step.name, trials.results())
    if step.name == run.record.scoring.name:  # only now is it known where answers were cut
        for stage in run.recipe.steps_of(Train)[-1:]:
            write_decoding(run, stage)
