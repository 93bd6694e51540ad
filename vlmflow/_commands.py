"""What each command does. Heavy imports stay inside, so that the light commands start at once."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tasks.prefect_server import prefect_server
from tasks.progress import progress
from vlmcore.config.loading import build_config
from vlmcore.config.run import Config
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow._reports import Report, run_report

if TYPE_CHECKING:
    from vlmcore.models.source import Source


def run(config: Config, until: str | None) -> Report:
    find_files(config.data)
    store = Store(config.store.folder)
    with store, prefect_server() as wait_for_server:
        from flows.registry import FLOWS
        from tasks.run import require_step
        from vlmcore.recipes.registry import open_recipe

        # The flow checks these too. Here a mistake shows without waiting for the server.
        require_step(config, until)
        open_recipe(config, store)
        wait_for_server()
        settings = config.model_dump(mode="json")
        return run_report(store, FLOWS[config.recipe].start(**settings, until=until))


def retry(store: Store, run: str, task: str | None, overrides: Sequence[str]) -> Report:
    Runs(store).load(run)
    with store, prefect_server() as wait_for_server:
        from flows.retry import retry as flow
        from tasks.run import replayable

        replayable(store, run, task, overrides)
        wait_for_server()
        return run_report(store, flow(run, task, list(overrides), str(store.root)))


def plan(config: Config) -> Report:
    find_files(config.data)
    from vlmcore.data.prepare import prepare, report, require_usable
    from vlmcore.hardware import find_hardware
    from vlmcore.recipes.planning import free_bytes, plan_steps
    from vlmcore.recipes.registry import open_recipe

    with Store(config.store.folder) as store:
        recipe, hardware = open_recipe(config, store), find_hardware(config.compute)
        with progress("prepare", "row") as bar:
            recipe.prepared = prepare(store, config.data, recipe.encoder, bar.advance)
        require_usable(recipe.prepared, config.data)
        steps = plan_steps(recipe, hardware)
        preview = recipe.preview(recipe.prepared["train"].examples[0])
        return {
            "recipe": config.recipe,
            "model": str(recipe.source.folder),
            "dtype": recipe.dtype,
            "devices": str(hardware),
            **report(recipe.prepared),
            "steps": steps,
            "disk_bytes": sum(step["disk_bytes"] for step in steps),
            "disk_free_bytes": free_bytes(store),
            "preview": [{"text": text, "target": target} for text, target in preview if text],
        }


def generate(store: Store, model: str, overrides: Sequence[str], **request: Any) -> Report:
    from vlmcore.recipes.base import Request
    from vlmcore.recipes.registry import RECIPES, recipe_for_model

    with store:
        source, record = _find_model(store, model, overrides)
        settings = record.config if record else _bare_settings(recipe_for_model(source), model)
        # The device at hand decides the precision, not the one that trained the model.
        config = build_config(settings, ["model.dtype=auto", *overrides])
        return {"text": RECIPES[config.recipe](config, store, source).generate(Request(**request))}


def export(store: Store, model: str, folder: Path, dtype: str, overrides: Sequence[str]) -> Report:
    from vlmcore.models.export import export as write

    with store:
        write(_find_model(store, model, overrides)[0], folder.absolute(), dtype)
    return {"model": str(folder.absolute())}


def _find_model(
    store: Store, name: str, overrides: Sequence[str]
) -> tuple["Source", RunRecord | None]:
    """The model that a run, `NAME@latest`, a folder or a hub name stands for, and its run."""
    from vlmcore.models.source import resolve_model

    runs = Runs(store)
    if name.endswith("@latest"):
        record = runs.latest(name.removesuffix("@latest"))
    else:
        folder = str(Path(name).absolute())
        record = next((r for r in reversed(runs.all()) if name == r.run or folder == r.model), None)
    if record and not record.model:
        raise InputError(f"{name} has no finished model. See `vlmflow status {name}`.")
    settings = record.config if record else _bare_settings("sft", name)
    model = build_config(settings, [o for o in overrides if o.startswith("model.")]).model
    if record:
        model = model.model_copy(update={"path": record.model, "revision": None})
    return resolve_model(model, store), record


def _bare_settings(recipe: str, model: str) -> dict[str, Any]:
    return {"recipe": recipe, "model": {"path": model}, "data": {"train": "unused"}}
