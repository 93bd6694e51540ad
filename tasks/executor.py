"""Carrying out a run: its recipe's list of steps in order, or one task alone."""

from vlmflow.tasks.evaluate import evaluate
from vlmflow.tasks.launchers.sbatch import cancel_jobs
from vlmflow.tasks.precompute import precompute, retry_task
from vlmflow.tasks.prepare import prepare
from vlmflow.tasks.promote import promote
from vlmflow.tasks.runs.run import Monitor, Run
from vlmflow.tasks.train import train

_TASKS = {
    "prepare": prepare,
    "precompute": precompute,
    "train": train,
    "evaluate": evaluate,
    "promote": promote,
}


def carry_out(run: Run, monitor: Monitor | None = None) -> str:
    """Returns the run's name. Without a `monitor` it needs no server.

    Each task looks its step up by name, since `run.recipe` is rebuilt when rows fail.
    """
    run.monitor = monitor or run.monitor
    with run:
        try:
            if run.only_task:
                retry_task(run)
            for step in () if run.only_task else run.recipe.all_steps:
                _TASKS[step.kind](run, step.label)
        except BaseException as error:
            if not isinstance(error, Exception):  # it is cancelled, perhaps before it attached
                cancel_jobs(run.folder)
            raise
    return run.record.run
