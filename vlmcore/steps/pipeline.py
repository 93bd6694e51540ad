"""A stage that names an earlier one's model.

It is opened on a stand-in, which is the model that the earlier stage starts from. That has the same
shapes and tokens, so its settings and rows are checked before anything trains. Once the real model
is there, it takes the stand-in's place, and the stage's keys are those of a run by itself.
"""

from collections.abc import Callable, Mapping
from typing import Any

from vlmcore.config.stages import stage_named
from vlmcore.data.sources import Files, find_files
from vlmcore.models.source import Source, naming_stages
from vlmcore.steps.opening import build_recipe, open_alone
from vlmcore.steps.recipe import Recipe
from vlmcore.steps.train import Train


def with_trained_models(stage: Recipe[Any], earlier: Mapping[str, Recipe[Any]]) -> Recipe[Any]:
    """It has no prepared rows yet. All its other names mean what they did when the run began."""
    models = {name: earlier[name].steps_of(Train)[-1].model() for name in stage.awaited}
    with naming_stages(models):
        fresh = open_alone(stage.config, stage.store)

    def chosen(before: Source, now: Source) -> Source:
        return now if before.stands_for else before

    pins = stage.pins.model_copy(deep=True)
    for setting, model in stage.pins.models.items():
        pins.models[setting] = chosen(model, fresh.pins.models[setting])
        if model.stands_for and (decoding := f"{setting} settings") in pins.files:
            pins.files[decoding] = fresh.pins.files[decoding]
    pins.judge = pins.judge and fresh.pins.judge and chosen(pins.judge, fresh.pins.judge)
    pins.retained = None
    source = chosen(stage.source, fresh.source)
    found = build_recipe(stage.config, stage.store, source, pins, stage.prefix)
    found.stages = stage.stages
    return found


def as_far_as_stored(
    recipe: Recipe[Any], files: Files, on_rows: Callable[[int], None] = lambda _: None
) -> Recipe[Any]:
    """A copy with every stage's rows prepared, on the real models wherever those are trained."""
    stages: dict[str, Recipe[Any]] = {}
    for name, stage in (*recipe.stages.items(), ("", recipe)):
        stage = build_recipe(stage.config, stage.store, stage.source, stage.pins, stage.prefix)
        if stage.awaited and all(_is_trained(stages[own]) for own in stage.awaited):
            stage = with_trained_models(stage, stages)
        stage.prepare(find_files(stage.config.data) if name else files, on_rows)
        stages[name] = stage
    last = stages.pop("")
    last.stages = stages
    return last


def starting_model(recipe: Recipe[Any]) -> Source:
    """That from which the run's model comes, through any stages between."""
    stage = recipe
    while earlier := stage_named(stage.config.model.path):
        stage = recipe.stages[earlier]
    return stage.source


def _is_trained(stage: Recipe[Any]) -> bool:
    last = stage.steps_of(Train)[-1]
    return not (stage.awaited or last.waits_for()) and last.is_done()
