"""From a model's name to its files, and to the recipe that can generate with it."""

import json
from pathlib import Path
from typing import Any

from vlmcore.config.loading import build_config, recorded_config
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import ModelSettings
from vlmcore.data.latent_tags import LATENT_START
from vlmcore.models.export.folder import generation_settings
from vlmcore.models.families.registry import family_of
from vlmcore.models.masked import MaskedModel
from vlmcore.models.source import Source, export_notes, resolve_model, stored_model
from vlmcore.steps.recipe import Recipe
from vlmcore.store.names import Names, is_tagged
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs


def run_behind(store: Store, name: str) -> RunRecord | None:
    """The run that `name` is, or whose model it means: as `NAME@latest`, a pin or a folder."""
    if is_tagged(name) and not Path(name).exists():
        return Names(store).find(name)
    folder = str(Path(name).absolute())
    return next(
        (r for r in reversed(Runs(store).all()) if name == r.run or folder == r.model), None
    )


def find_model(store: Store, settings: ModelSettings) -> tuple[Source, RunRecord | None]:
    """Unlike in a training config, `path` may also be a run's own name."""
    if record := run_behind(store, settings.path):
        folder = str(stored_model(record, settings.path))
        settings = settings.model_copy(update={"path": folder, "revision": None})
    return resolve_model(settings, store), record


def recorded_settings(source: Source, record: RunRecord | None) -> dict[str, Any]:
    """As its run scored it. The first release's folders record none."""
    if not record:
        return generation_settings(source)
    of_the_run = recorded_config(record.config).generation_settings()
    own, was_trained = generation_settings(source), any(step.curves for step in record.steps)
    return of_the_run | own if was_trained else own | of_the_run


def settings_to_generate(source: Source, record: RunRecord | None) -> dict[str, Any]:
    """A config's `recipe`, and that recipe's section as the model must be run."""
    recipe = record.config["recipe"] if record else _recipe_for(source)
    recipe = "sft" if recipe == "distill" else recipe  # whose config would ask for the teacher
    own = recorded_settings(source, record)
    return {"recipe": recipe} | ({recipe: own[recipe]} if recipe in own else {})


def remembered_prompt(source: Source, record: RunRecord | None) -> str | None:
    """The one question that it was trained on, as its run or its export has it."""
    own = record and record.data_report.get("prompt")
    return own or export_notes(source.last_folder).get("prompt")


def _recipe_for(source: Source) -> str:
    family = family_of(source)
    if issubclass(family, MaskedModel):
        return "elbo_kto"
    return "monet" if LATENT_START in family.read_tokenizer(source).get_added_vocab() else "sft"


def pinned_to_answer(store: Store, settings: ModelSettings) -> tuple[Source, bytes]:
    """The model and the settings that it generates under, for a run's pins."""
    source, record = find_model(store, settings)
    source.require_readable()
    return source, json.dumps(settings_to_generate(source, record)).encode()


def recipe_to_answer(store: Store, source: Source, settings: bytes) -> Recipe[Any]:
    """That which loads it as its training would, and knows its way of answering."""
    config = build_config(json.loads(settings) | {"model": {"path": "/"}, "data": {"train": "/"}})
    return RECIPES[config.recipe].recipe_class.of(config, store, source)
