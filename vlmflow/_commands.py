"""What each command does. Heavy imports stay inside, so that the light commands start at once."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmcore.config.loading import build_config, recorded_config
from vlmcore.config.run import Config
from vlmcore.data.sources import find_files
from vlmcore.errors import InputError
from vlmcore.store.moving import hub_name
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord
from vlmflow._reports import Report, run_report
from vlmflow.tasks.compute.copies import on_one_copy
from vlmflow.tasks.compute.standby import standing_by
from vlmflow.tasks.reporting.progress import console
from vlmflow.tasks.services.prefect_server import prefect_server

if TYPE_CHECKING:
    from vlmcore.models.source import Source


def run(config: Config, until: str | None) -> Report:
    store = Store(config.store.folder)
    return run_report(store, on_one_copy(store, config.compute, lambda: _run(config, until)))


def _run(config: Config, until: str | None) -> str:
    files = find_files(config.data)
    with prefect_server() as wait_for_server, standing_by(config):
        from vlmflow.flows.recipes import start_opened
        from vlmflow.tasks.runs.opened import Opened

        opened = Opened.of(config, until, files)  # while the server starts
        wait_for_server()
        return start_opened(opened)


def retry(store: Store, run: str, task: str | None, overrides: Sequence[str]) -> Report:
    record = Names(store).find(run)
    run, config = record.run, recorded_config(record.config, overrides, run)
    on_one_copy(store, config.compute, lambda: _retry(store, config, run, task, overrides))
    return run_report(store, run)


def _retry(
    store: Store, config: Config, run: str, task: str | None, overrides: Sequence[str]
) -> str:
    with store, prefect_server() as wait_for_server, standing_by(config):
        from vlmflow.flows.retry import retry as flow
        from vlmflow.tasks.runs.opened import replayable

        replayable(store, run, task, overrides)
        wait_for_server()
        flow(run, task, list(overrides), str(store.root))
    return run


def generate(
    store: Store,
    model: str,
    overrides: Sequence[str],
    temperature: float,
    seed: int | None,
    **request: Any,
) -> Report:
    from vlmcore.models.generation import Sampling
    from vlmcore.recipes.base import Request
    from vlmcore.recipes.finding import recorded_settings, settings_to_generate
    from vlmcore.recipes.opening import build_recipe

    with store:
        source, record = _find_model(store, model, overrides)
        if record:
            recorded = recorded_settings(source, record)
            settings = {
                name: own | recorded[name] if name in recorded else own
                for name, own in record.config.items()
            }
        else:
            settings = _bare_settings(model) | settings_to_generate(source, None)
        # The device at hand decides the precision, not the one that trained the model.
        config = build_config(settings, ["model.dtype=auto", *overrides])
        config.compute.slurm = config.compute.nodes = config.compute.devices = None
        sampling = Sampling(temperature, secrets.randbits(32) if seed is None else seed)
        asked = Request(**request, sampling=sampling)
        found = build_recipe(config, store, source).answer(asked)
    if found["cut"]:
        console.print("The answer is cut short. --max-new-tokens sets its limit.", style="yellow")
    return {"text": found["answer"], "cut": found["cut"]}


def export(
    store: Store,
    model: str,
    folder: Path,
    overrides: Sequence[str],
    dtype: str,
    adapter: bool,
    repository: str | None,
    public: bool,
) -> Report:
    from vlmcore.models.export import answer_limit, require_free
    from vlmcore.models.export import export as write
    from vlmcore.recipes.finding import recorded_settings
    from vlmflow._card import model_card
    from vlmflow._hub import open_repository, push

    if public and not repository:
        raise InputError("--public needs --push")
    if adapter and dtype != "auto":
        raise InputError("--dtype is for a merged model. An adapter is written in float32.")
    with store:
        source, record = _find_model(store, model, overrides)
        require_free(source, folder := folder.absolute())
        if adapter and repository and not hub_name(source.folder):
            raise InputError("--push: this adapter's base is not on the hub. Leave --adapter out.")
        repository = repository and open_repository(repository, public)
        scored, _ = _find_model(store, model, [x for x in overrides if x.startswith("model.path")])
        card = model_card(source, record, repository or folder.name, adapter, dtype, scored)
        limit = answer_limit(record) if record else None
        write(source, folder, dtype, recorded_settings(source, record), adapter, card, limit)
    return {"model": str(folder), "url": push(folder, repository) if repository else None}


def _find_model(
    store: Store, name: str, overrides: Sequence[str]
) -> tuple["Source", RunRecord | None]:
    """The model that a run, `NAME@latest`, a pin, a folder or a hub name means, and its run."""
    from vlmcore.models.source import resolve_model, stored_model
    from vlmcore.recipes.finding import run_behind

    record = run_behind(store, name)
    folder = record and str(stored_model(record, name))
    settings = record.config if record else _bare_settings(name)
    # The model has its template, whose file may be gone.
    settings = settings | {"model": settings["model"] | {"chat_template": None}}
    named = build_config(settings).model.path
    model = build_config(settings, [o for o in overrides if o.startswith("model.")]).model
    base = Path(model.path) if model.path != named else None
    own = {"path": folder, "revision": None} if record else {"path": named}
    return resolve_model(model.model_copy(update=own), store, base), record


def _bare_settings(model: str) -> dict[str, Any]:
    return {"recipe": "sft", "model": {"path": model}, "data": {"train": "unused"}}
