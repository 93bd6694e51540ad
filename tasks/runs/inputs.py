"""A run's inputs, looked up once: afresh from a config, or from an earlier attempt's record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from vlmcore.config.loading import recorded_config
from vlmcore.config.run import Config
from vlmcore.data.sources import DataFile, find_files
from vlmcore.errors import InputError
from vlmcore.steps.opening import (
    open_recipe,
    pin_edited_functions,
    pin_for_retry,
    run_identity,
    step_kinds,
)
from vlmcore.steps.recipe import Recipe
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.tasks.runs.allowed import require_allowed
from vlmflow.tasks.runs.mirroring import recall_title
from vlmflow.tasks.runs.receipts import surroundings_of

Files = dict[str, list[DataFile]]
MAY_CHANGE = ("compute", "precompute")


@dataclass(frozen=True)
class RunInputs:
    """A config with its names resolved and its files listed. Closing `recipe.store` ends it."""

    recipe: Recipe[Any]
    files: Files
    identity: str
    until: str | None
    surroundings: str | None  # for its receipt, from before anything was read
    share: float | None = None  # of the last training's steps, for a halving sweep

    @classmethod
    def of(cls, config: Config, until: str | None = None, files: Files | None = None) -> Self:
        steps = step_kinds(config) if until else {}
        if until in config.earlier_stages:
            until = [name for name in steps if name.startswith(f"{until}.")][-1]
        if until is not None and until not in steps:
            raise InputError(f"{config.recipe} has no step {until!r}. It has {', '.join(steps)}.")
        require_allowed(config)
        files = files or find_files(config.data)
        recall_title(config, store := Store(config.store.folder))  # which the config may name
        surroundings = surroundings_of(config, store)
        recipe = open_recipe(config, store)
        return cls(recipe, files, run_identity(recipe, files), until, surroundings)


def replayable(store: Store, run: str, task: str | None, overrides: Sequence[str]) -> RunRecord:
    """The run's record with `overrides` applied, if it can be replayed."""
    runs = Runs(store)
    record = runs.load(run)
    if record.state == "running":
        raise InputError(f"{run} is still running")
    for override in overrides:
        if override.strip().partition("=")[0].split(".")[0] not in MAY_CHANGE:
            raise InputError(
                f"{override}: a retry may change only compute and precompute. Use `vlmflow run`, "
                "which reuses what is stored."
            )
    record.config = recorded_config(record.config, overrides, run).model_dump(mode="json")
    if task is not None and task not in (tasks := list(runs.tasks(record))):
        known = f"Its tasks are {tasks[0]} to {tasks[-1]}." if tasks else "It has no shard tasks."
        raise InputError(f"{run} has no task {task!r}. {known}")
    if not record.made:
        record.started = record.recency  # which earlier releases did not note
        pin_edited_functions(record, store)
    pin_for_retry(record, store)
    return record
