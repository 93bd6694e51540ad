"""What keeps a schedule or a sweep from repeating a run: one that is under way, or done."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from vlmcore.config.run import Config
from vlmcore.errors import DamagedError, VlmflowError
from vlmcore.hardware import find_hardware
from vlmcore.hashing import digest
from vlmcore.steps.contest import terms_of
from vlmcore.steps.gate import gate_of
from vlmcore.steps.opening import pin_for_retry, recipe_of
from vlmcore.steps.pipeline import as_far_as_stored
from vlmcore.steps.planning import plan_steps
from vlmcore.steps.recipe import Recipe
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, RunRecord, Runs
from vlmflow.tasks.runs.inputs import RunInputs


def settings_lease(config: Config, alone: bool) -> Lease:
    """Every run of these settings holds it. One that asks for it `alone` finds any other."""
    name = f"settings/{digest(config.model_dump(mode='json', exclude={'schedule'}))}"
    return Store(config.store.folder).lease(name, shared=not alone)


def unchanged_since(inputs: RunInputs) -> RunRecord | None:
    """The run that `NAME@latest` means, if a new run would only repeat it."""
    recipe, latest = inputs.recipe, None
    config, store = recipe.config, recipe.store
    with suppress(DamagedError):  # a new run then takes the name
        latest = Runs(store).latest(config.name or config.recipe)
    if not latest or latest.identity != inputs.identity:
        return None
    if any(step.state not in DONE for step in latest.steps):
        return None
    # The identity covers the data files, but not the images or other files that they name.
    recipe = as_far_as_stored(recipe, inputs.files)
    if recipe.prepared_folders() != latest.prepared:
        return None
    if gate_of(recipe) and terms_of(recipe).key != latest.terms:
        return None
    return latest if _needs_no_work(recipe, latest) else None


def is_whole(record: RunRecord, store: Store) -> bool:
    """Whether it is finished, and all that it made is there. Only an attempt can ask a mirror."""
    if record.config["store"].get("mirror"):
        return False
    files = [path for step in record.steps for path in (step.written, *(step.files or ())) if path]
    if not record.is_finished or not all(Path(path).exists() for path in files):
        return False
    with suppress(VlmflowError, OSError):  # another attempt will say what is wrong
        pin_for_retry(record := record.model_copy(deep=True), store)
        return _needs_no_work(recipe_of(record, store), record)
    return False


def _needs_no_work(recipe: Recipe[Any], record: RunRecord) -> bool:
    for step in recipe.all_steps:
        step.recipe.failed_rows = {own.name: set(own.failed_rows) for own in record.steps}
    steps = plan_steps(recipe, find_hardware(recipe.config.compute))
    return all(step["action"] == "reuse" for step in steps)
